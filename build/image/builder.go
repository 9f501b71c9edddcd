package main

import (
	"context"
	"os"
	"path/filepath"

	"github.com/twillnet/twill/build/checkout"
	"github.com/twillnet/twill/build/oci"
)

type platform = checkout.Platform

func linux(arch string) platform { return platform{OS: "linux", Arch: arch} }

// A builder compiles the checkout into a temporary folder.
type builder struct {
	source checkout.Checkout
	dir    string
}

func newBuilder(ctx context.Context, version string) (*builder, error) {
	source, err := checkout.Open(ctx, version)
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "twill-image-")
	if err != nil {
		return nil, err
	}
	return &builder{source, dir}, nil
}

func (b *builder) close() { _ = os.RemoveAll(b.dir) }

func (b *builder) compile(ctx context.Context, p platform) (oci.Contents, error) {
	contents := oci.Contents{
		Licence: b.source.Licence, Version: b.source.Version, Revision: b.source.Revision,
		BinDir: filepath.Join(b.dir, p.OS, p.Arch), Windows: p == windows,
	}
	return contents, b.source.Compile(ctx, p, contents.BinDir)
}
