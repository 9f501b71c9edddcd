// Dist builds twill's archives and packages. "make dist" runs it from the top of the checkout.
// The same commit and Go release give the same bytes.
package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/twillnet/twill/build/checkout"
)

// An empty option means the default, as make passes every one.
type options struct{ only, version, out string }

func main() {
	var o options
	flag.StringVar(&o.only, "only", "", "the `targets` to build, such as linux/amd64,darwin (default: all)")
	flag.StringVar(&o.version, "version", "", "the version to stamp (default: what git describes)")
	flag.StringVar(&o.out, "out", "", "the `folder` to write to (default: dist)")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "dist:", err)
		os.Exit(1)
	}
}

// A release is what all targets share.
type release struct {
	source checkout.Checkout
	// version is in the form that both deb and rpm take.
	version string
	time    time.Time
	// work is a temporary folder.
	work string
}

func run(ctx context.Context, o options) error {
	chosen, err := chooseTargets(o.only)
	if err != nil {
		return err
	}
	var r release
	if r.source, err = checkout.Open(ctx, o.version); err != nil {
		return err
	}
	if r.time, err = checkout.Time(ctx); err != nil {
		return err
	}
	if r.version, err = packageVersion(r.source.Version, r.time); err != nil {
		return err
	}
	out := cmp.Or(o.out, "dist")
	if err := os.MkdirAll(out, 0o755); err != nil {
		return err
	}
	// It is inside out, so that finished files can be renamed there.
	if r.work, err = os.MkdirTemp(out, ".work-"); err != nil {
		return err
	}
	defer os.RemoveAll(r.work)
	if r.work, err = filepath.Abs(r.work); err != nil {
		return err
	}

	var names []string
	for _, t := range chosen {
		built, err := r.build(ctx, t)
		if err != nil {
			return err
		}
		names = append(names, built...)
	}
	if err := publish(r.work, out, names); err != nil {
		return err
	}
	fmt.Printf("wrote to %s: %s %s\n", out, strings.Join(names, " "), sumsName)
	return nil
}

// build returns the names of the files that it has left in r.work.
func (r release) build(ctx context.Context, t target) ([]string, error) {
	folder := strings.Join([]string{"twill", r.version, t.OS, t.archName()}, "_")
	programs := filepath.Join(r.work, folder)
	if err := r.source.Compile(ctx, t.Platform, programs); err != nil {
		return nil, err
	}
	files, err := r.contents(t, programs)
	if err != nil {
		return nil, err
	}
	archive, write := folder+".tar.gz", writeTar
	if t.OS == "windows" {
		archive, write = folder+".zip", writeZip
	}
	names := []string{archive}
	var group errgroup.Group
	group.Go(func() error {
		return create(filepath.Join(r.work, archive), func(to *os.File) error { return write(to, inArchive(folder, files), r.time) })
	})
	if t.OS == "linux" {
		deb, rpm := fmt.Sprintf("twill_%s-1_%s.deb", r.version, t.debArch), fmt.Sprintf("twill-%s-1.%s.rpm", r.version, t.rpmArch)
		names = append(names, deb, rpm)
		group.Go(func() error { return r.writePackages(ctx, t, files, deb, rpm) })
	}
	return names, group.Wait()
}
