// Package checkout compiles the source in the current folder for release, so that images and
// packages hold the same programs.
package checkout

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// versionVariable is where internal/version expects the linker to put the release.
const versionVariable = "github.com/twillnet/twill/internal/version.release"

// oneWord keeps a version from being split into flags for the linker.
var oneWord = regexp.MustCompile(`^[^\s'"]+$`)

// A Platform has Go's names. Arch "arm" is ARMv7.
type Platform struct{ OS, Arch string }

func (p Platform) String() string { return p.OS + "/" + p.Arch }

// A Checkout is the source. Without git, as in a source archive, its Revision is empty.
type Checkout struct {
	Version, Revision string
	Licence           []byte
}

// Open takes the version from git, unless one is given.
func Open(ctx context.Context, version string) (Checkout, error) {
	licence, err := os.ReadFile("LICENSE")
	if err != nil {
		return Checkout{}, fmt.Errorf("%w: run this from the top of the checkout", err)
	}
	version = cmp.Or(version, git(ctx, "describe", "--tags", "--match", "v*", "--always", "--abbrev=12", "--dirty"), "dev")
	if !oneWord.MatchString(version) {
		return Checkout{}, fmt.Errorf("the version %q has spaces or quotes: set VERSION to one such as v1.2.3", version)
	}
	return Checkout{Version: version, Revision: git(ctx, "rev-parse", "HEAD"), Licence: licence}, nil
}

// Time returns SOURCE_DATE_EPOCH, or else when the commit was made.
func Time(ctx context.Context) (time.Time, error) {
	text := cmp.Or(os.Getenv("SOURCE_DATE_EPOCH"), git(ctx, "log", "-1", "--no-show-signature", "--format=%ct"))
	if text == "" {
		return time.Time{}, fmt.Errorf("git knows no commit here to take the files' time from: set SOURCE_DATE_EPOCH, such as to %d", time.Now().Unix())
	}
	seconds, err := strconv.ParseUint(text, 10, 32) // as wide as in rpm and zip
	if err != nil {
		return time.Time{}, fmt.Errorf("SOURCE_DATE_EPOCH is %q: set it to the seconds since 1970, as 'date +%%s' prints them", text)
	}
	return time.Unix(int64(seconds), 0).UTC(), nil
}

// Compile puts the platform's programs in dir. It leaves out all that depends on the machine: its paths, and its
// choice of instructions. The compiler's flags are those of "make test", so that the two share a cache.
func (c Checkout) Compile(ctx context.Context, p Platform, dir string) error {
	programs := "./cmd/..."
	if p.OS == "darwin" {
		programs = "./cmd/twill" // it is never a node
	}
	fmt.Printf("building twill %s for %s\n", c.Version, p)
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-buildvcs=false", "-gcflags=all=-dwarf=false",
		"-ldflags", "-s -w -X "+versionVariable+"="+c.Version, "-o", dir+"/", programs)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS="+p.OS, "GOARCH="+p.Arch, "GOAMD64=v1", "GOARM64=v8.0", "GOARM=7")
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("build for %s: %w", p, err)
	}
	return nil
}

// git returns "" where there is no git or no repository.
func git(ctx context.Context, args ...string) string {
	out, err := exec.CommandContext(ctx, "git", args...).Output()
	if err != nil {
		return ""
	}
	return strings.TrimSpace(string(out))
}
