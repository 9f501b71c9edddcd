// Nfpm writes a deb and an rpm for build/dist. It is a module of its own, to keep nfpm's forty
// dependencies out of twill's.
//
//	nfpm SCRIPTS_FOLDER DESCRIPTION DEB_ARCH DEB RPM_ARCH RPM
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/goreleaser/nfpm/v2"
	"github.com/goreleaser/nfpm/v2/deb"
	"github.com/goreleaser/nfpm/v2/rpm"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "nfpm:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) != 6 {
		return errors.New("this is a step of 'make dist': run that")
	}
	if err := os.Chdir(args[0]); err != nil {
		return err
	}
	return errors.Join(write(deb.Default, args[1], args[2], args[3]), write(rpm.DefaultRPM, args[1], args[4], args[5]))
}

func write(packager nfpm.Packager, description, arch, path string) error {
	config, err := nfpm.ParseFileWithEnvMapping(description, func(string) string { return "" })
	if err != nil {
		return err
	}
	config.Arch = arch
	to, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(packager.Package(&config.Info, to), to.Close())
}
