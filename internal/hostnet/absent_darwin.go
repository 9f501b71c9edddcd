package hostnet

import (
	"context"
	"errors"
	"net/netip"

	"github.com/twillnet/twill/internal/footprint"
	"github.com/twillnet/twill/internal/links"
)

// macOS is never a node. Its command line refuses what would lead here.

var errNoNode = errors.New("macOS cannot be a node: run this on Linux or Windows")

// CheckPrivilege fails, as nobody may program this host.
func CheckPrivilege() error { return errNoNode }

// Links fails.
func Links() ([]links.Link, error) { return nil, errNoNode }

// RouteTo knows no route.
func RouteTo(_, _ netip.Addr) (links.Route, bool) { return links.Route{}, false }

// Watch fails.
func Watch(context.Context, func()) error { return errNoNode }

// AddAlias fails.
func AddAlias(netip.Addr) (remove func(), _ error) { return nil, errNoNode }

// Remove fails.
func Remove(*footprint.Record) (Removal, error) { return Removal{}, errNoNode }
