// Package registry is the cluster's record of itself: its CA, ranges, tokens,
// nodes and blocks, kept in a store.
//
// The store changes one record at a time, so each operation orders its writes
// such that a crash between them leaves only what a later sweep can finish.
package registry

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/time/rate"

	"github.com/twillnet/twill/internal/ipam"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

const (
	kindCluster store.Kind = "cluster"
	kindNode    store.Kind = "node"
	kindBlock   store.Kind = "block"
	kindBan     store.Kind = "ban"
	kindToken   store.Kind = "token"
	kindServer  store.Kind = "server"
	kindAPI     store.Kind = "api"
	// kindDeparture is of a node whose Node has been deleted.
	kindDeparture store.Kind = "departure"
)

const caName, layoutName = "ca", "layout"

// IsSecret reports whether records of a kind hold keys or tokens.
func IsSecret(kind store.Kind) bool { return kind == kindCluster || kind == kindToken }

// Layout is the cluster's use of addresses.
type Layout struct {
	Ranges   []ipam.Range   `json:"ranges"`
	Services []netip.Prefix `json:"services"`
}

// View returns the layout as agents know it.
func (l Layout) View() model.Ranges {
	return model.Ranges{Pods: ipam.RangePrefixes(l.Ranges...), Services: l.Services}
}

// ReservedForServices lists the Service ranges as ones that pods must stay out of.
func (l Layout) ReservedForServices() (reserved []ipam.Reserved) {
	for _, prefix := range l.Services {
		reserved = append(reserved, ipam.Reserved{Prefix: prefix, What: "the Service range"})
	}
	return reserved
}

// Observer hears of the members, first all of them and then each change. It must
// not block, or call the Registry.
type Observer interface {
	NodeChanged(Node)
	NodeRemoved(model.NodeID)
}

// Registry is safe for concurrent use, also beside others on the same store.
type Registry struct {
	store store.Store
	log   *slog.Logger
	ca    *pki.Authority

	layout     *table[Layout]
	nodes      *table[Node]
	blocks     *table[block]
	bans       *table[ban]
	tokens     *table[Token]
	servers    *table[Server]
	departures *table[Departure]
	endpoints  *table[apiService]
	names      sync.Map // model.NodeID to model.NodeName

	supply        supply
	fillsPodCIDRs bool
	// untidy says that a range that is being deleted may have lost its last block.
	untidy chan struct{}

	// writing keeps this server's own operations from conflicting.
	writing sync.Mutex
}

// Options configure a Registry.
type Options struct {
	Store store.Store
	// Copy, if set, is read at the start and then followed in the store's place. It may be old, but is always there.
	Copy store.Reader
	Log  *slog.Logger
	// Layout returns the layout to use, given the stored one, which is nil for a new cluster.
	Layout   func(stored *Layout) (Layout, error)
	Observer Observer
	// These, if set, are as restricted as an Observer. SupplyChanged hears of the
	// ranges and the endpoints, and of blocks that have become free.
	ServersChanged, TokensChanged, SupplyChanged func()
	// SharesRanges says that Kubernetes may allocate too, so that no block is given out before SetPodCIDRs.
	SharesRanges bool
	// FillsPodCIDRs says that only twill is meant to set Nodes' spec.podCIDRs.
	FillsPodCIDRs bool
}

// Open reads the cluster from the store, or founds it there. Nothing can be
// changed unless Run is running.
func Open(ctx context.Context, o Options) (*Registry, error) {
	r := &Registry{
		store: o.Store, log: o.Log,
		nodes: newTable[Node](o.Store, kindNode), blocks: newTable[block](o.Store, kindBlock),
		bans: newTable[ban](o.Store, kindBan), tokens: newTable[Token](o.Store, kindToken),
		servers: newTable[Server](o.Store, kindServer), departures: newTable[Departure](o.Store, kindDeparture),
	}
	r.followSupply(o)
	r.nodes.amends, r.layout.amends = true, true
	r.endpoints = newTable[apiService](o.Store, kindAPI)
	r.endpoints.only, r.endpoints.onChange = endpointsName, func(_, _ *apiService) { r.supply.changed() }
	if o.ServersChanged != nil {
		r.servers.onChange = func(_, _ *Server) { o.ServersChanged() }
	}
	if o.TokensChanged != nil {
		r.tokens.onChange = func(_, _ *Token) { o.TokensChanged() }
	}
	r.nodes.onChange = func(before, after *Node) {
		if before != nil && (after == nil || after.ID() != before.ID()) {
			r.names.Delete(before.ID())
			o.Observer.NodeRemoved(before.ID())
		}
		if after != nil {
			r.names.Store(after.ID(), after.Name)
			o.Observer.NodeChanged(*after)
		}
	}
	// Read everything first: a record of a newer format must stop any write.
	for _, t := range r.tables() {
		if o.Copy != nil {
			t.followCopy(o.Copy)
		}
		if err := t.load(ctx); err != nil {
			return nil, err
		}
	}
	if err := retry(func() error { return r.found(ctx, o.Layout) }); err != nil {
		return nil, err
	}
	return r, r.layout.load(ctx)
}

type mirror interface {
	followCopy(store.Reader)
	load(context.Context) error
	follow(ctx context.Context, failed func(error)) error
}

func (r *Registry) tables() []mirror {
	return []mirror{r.layout, r.nodes, r.blocks, r.bans, r.tokens, r.servers, r.departures, r.endpoints}
}

// found writes whatever the cluster still lacks. The layout goes last, and marks
// the cluster as complete.
func (r *Registry) found(ctx context.Context, choose func(*Layout) (Layout, error)) error {
	stored, record, err := read[Layout](ctx, r.layout.source, layoutName)
	if err != nil {
		return err
	}
	layout, err := choose(stored)
	if err != nil {
		return err
	}
	ca, _, err := read[pki.StoredAuthority](ctx, r.layout.source, caName)
	if err == nil && ca == nil {
		ca = new(pki.StoredAuthority)
		if *ca, err = pki.NewAuthority(); err == nil {
			err = write(ctx, r.store, store.Record{Kind: kindCluster, Name: caName}, ca)
		}
	}
	if err != nil {
		return err
	}
	if r.ca, err = ca.Load(); err != nil {
		return err
	}
	if stored == nil {
		if err := r.foundTokens(ctx); err != nil {
			return err
		}
	} else if reflect.DeepEqual(*stored, layout) {
		return nil
	}
	err = write(ctx, r.store, record, layout)
	if stored != nil && errors.Is(err, store.ErrNoQuorum) { // this server may be the one that makes it
		r.log.Warn("the ranges stay as they are stored: restart this server once there is a quorum")
		return nil
	}
	return err
}

func read[T any](ctx context.Context, s store.Reader, name string) (*T, store.Record, error) {
	record, err := s.Get(ctx, kindCluster, name)
	record.Kind, record.Name = kindCluster, name
	if errors.Is(err, store.ErrNotFound) {
		return nil, record, nil
	}
	if err != nil {
		return nil, record, err
	}
	value, err := decode[T](record)
	return &value, record, err
}

// write puts value in the place of a record as it was read, or of one that has only a kind and a name.
func write[T any](ctx context.Context, s store.Store, record store.Record, value T) (err error) {
	if record.Value, err = encode(value, record.Value); err == nil {
		_, err = s.Put(ctx, record)
	}
	return err
}

// Run follows the store, and finishes interrupted operations, until ctx ends.
func (r *Registry) Run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	warnings := rate.Sometimes{Interval: time.Minute}
	failed := func(err error) {
		warnings.Do(func() { r.log.Warn("cannot follow the store, so nodes can neither join nor leave", "error", err) })
	}
	for _, t := range r.tables() {
		group.Go(func() error { return t.follow(ctx, failed) })
	}
	group.Go(func() error { r.keepRetiring(ctx); return nil })
	for ctx.Err() == nil {
		if err := r.sweep(ctx, time.Now()); err != nil && ctx.Err() == nil {
			r.log.Warn("cannot tidy the store; will try again", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(orphanGrace):
		}
	}
	return group.Wait()
}

// CutOffFor returns how long the members have gone unheard of, or zero.
func (r *Registry) CutOffFor() time.Duration {
	if since := r.nodes.failing.Load(); since != nil {
		return time.Since(*since)
	}
	return 0
}

// IsCurrent reports whether what goes into the view is as a quorum has it. While that changes, it may say no.
func (r *Registry) IsCurrent(ctx context.Context) bool {
	return r.layout.isCurrent(ctx) && r.servers.isCurrent(ctx) && r.nodes.isCurrent(ctx)
}

// CA returns the cluster's certificate authority.
func (r *Registry) CA() *pki.Authority { return r.ca }

// Layout returns the cluster's ranges. The caller must not change what it refers to.
func (r *Registry) Layout() Layout {
	found, _ := r.layout.get(layoutName)
	return found.value
}

// Refusal is a request that the registry will not grant. Its message gives the
// cause and the cure.
type Refusal struct {
	Reason  Reason
	Message string
}

// Reason classifies a Refusal.
type Reason int

// The reasons for a Refusal.
const (
	ReasonInvalid Reason = iota
	ReasonUnauthenticated
	ReasonBanned
	// ReasonNotYet is one that time may cure.
	ReasonNotYet
)

func (r *Refusal) Error() string { return r.Message }

// Refuse returns a Refusal.
func Refuse(reason Reason, format string, args ...any) error {
	return &Refusal{Reason: reason, Message: fmt.Sprintf(format, args...)}
}
