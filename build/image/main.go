// Image builds twill's container image, without Docker. "make image" runs it from the top of the
// checkout.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"strings"

	"github.com/twillnet/twill/build/oci"
)

var (
	archivePaths  = map[string]string{"linux": "dist/twill-image.tar", "windows": "dist/twill-image-windows.tar"}
	architectures = []string{"amd64", "arm64"}
	windows       = platform{OS: "windows", Arch: "amd64"}
)

// An empty option means the default, as make passes every one.
type options struct{ arch, push, version, windows string }

func main() {
	var o options
	flag.StringVar(&o.arch, "arch", "", "the Linux archive's architecture, amd64 or arm64 (default: this machine's)")
	flag.StringVar(&o.push, "push", "", "push every platform to `REGISTRY/NAME:TAG`, and write no archive")
	flag.StringVar(&o.version, "version", "", "the version to stamp (default: what git describes)")
	flag.StringVar(&o.windows, "windows", "", "whether to build for Windows too, yes or no (default: yes)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	platforms, err := o.platforms()
	if err != nil {
		return err
	}
	b, err := newBuilder(ctx, o.version)
	if err != nil {
		return err
	}
	defer b.close()
	if o.push != "" {
		return push(ctx, b, platforms, o.push)
	}
	return writeArchives(ctx, b, platforms)
}

func (o options) platforms() (platforms []platform, _ error) {
	switch arch := cmp.Or(o.arch, runtime.GOARCH); {
	case o.push != "" && o.arch != "":
		return nil, errors.New("a push always has both architectures: leave out ARCH")
	case o.push != "":
		for _, arch := range architectures {
			platforms = append(platforms, linux(arch))
		}
	case !slices.Contains(architectures, arch):
		return nil, fmt.Errorf("there is no image for %q: set ARCH to %s", arch, strings.Join(architectures, " or "))
	default:
		platforms = []platform{linux(arch)}
	}
	switch strings.ToLower(o.windows) {
	case "", "yes", "true", "1":
		return append(platforms, windows), nil
	case "no", "false", "0":
		return platforms, nil
	}
	return nil, fmt.Errorf("%q does not say whether to build for Windows: set WINDOWS to yes or no", o.windows)
}

func writeArchives(ctx context.Context, b *builder, platforms []platform) error {
	for _, p := range platforms {
		contents, err := b.compile(ctx, p)
		if err != nil {
			return err
		}
		path := archivePaths[p.OS]
		if err := oci.WriteArchive(path, contents); err != nil {
			return err
		}
		fmt.Printf("wrote %s as %s; on each %s node, run: ctr -n k8s.io images import %[2]s\n", oci.LocalName, path, p)
	}
	return nil
}

func push(ctx context.Context, b *builder, platforms []platform, to string) error {
	destination, err := oci.ParseDestination(to)
	if err != nil {
		return err
	}
	all := make([]oci.Contents, len(platforms))
	for i, p := range platforms {
		if all[i], err = b.compile(ctx, p); err != nil {
			return err
		}
	}
	pinned, err := destination.Push(ctx, all...)
	if err != nil {
		return err
	}
	fmt.Println("pushed", pinned)
	return nil
}
