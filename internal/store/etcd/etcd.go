// Package etcd keeps a store.Store in an etcd that runs inside this process.
package etcd

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"

	"github.com/twillnet/twill/internal/model"
)

// history is how long a cursor stays usable at least, as in Kubernetes.
const history = 5 * time.Minute

// handoverLimit is how long a leader that stops waits for a successor, which may be stopping too.
const handoverLimit = time.Second

var errClosed = errors.New("the store is closed")

// Match these with errors.Is.
var (
	// ErrRemoved means that the other members have taken this one out.
	ErrRemoved = errors.New("this server has been removed from the cluster")
	// ErrUnreached means that a joiner may try again with the same Invitation, and ErrOutdated that it needs another.
	ErrUnreached = errors.New("no server's store answers")
	ErrOutdated  = errors.New("this attempt to join has lapsed")
)

// Options describe one member.
type Options struct {
	Dir  string
	Name model.NodeName
	// Port is for the other members. It is opened only when there are some.
	Port uint16
	// Invitation is for the first start of any member but the founder.
	Invitation *Invitation
	Log        *slog.Logger

	// These are for tests. logLength is how many entries etcd keeps.
	history   time.Duration
	logLength uint64
}

// Store is one member of an etcd cluster.
type Store struct {
	reader
	options Options
	folder  *folder
	etcd    *embed.Etcd
	client  *clientv3.Client
	// established is the folder's, for other goroutines.
	established atomic.Bool
	serving     atomic.Bool

	tls    *tls.Config
	portMu sync.Mutex
	port   *http.Server

	greeter     greeter
	survey      survey
	surveyStale chan struct{}
	surveying   sync.WaitGroup
	// changing guards lastInvited too.
	changing    sync.Mutex
	lastInvited time.Time

	leaderLost, lastAgreed atomic.Pointer[time.Time]

	running  context.Context // ends, with the cause, at Close or on failure
	stop     context.CancelCauseFunc
	requests sync.RWMutex // read-held by each request

	failed   chan error
	crashed  chan struct{} // closed when etcd is stuck and cannot be shut down
	crash    sync.Once
	crashErr error

	close    sync.Once
	closeErr error
}

// Open starts etcd in a folder, which it creates if need be. It returns when the folder has a
// whole copy of the store, with or without a quorum. ctx bounds only the start.
func Open(ctx context.Context, o Options) (*Store, error) {
	f, err := openFolder(o.Dir)
	if err != nil {
		return nil, err
	}
	s := &Store{options: o, folder: f, failed: make(chan error, 1), crashed: make(chan struct{}), surveyStale: make(chan struct{}, 1)}
	s.reader, s.greeter.Transport = reader{store: s}, &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: time.Minute}
	s.running, s.stop = context.WithCancelCause(context.Background())
	if err := s.unlessCrashed(func() error { return s.start(ctx) }); err != nil {
		_ = s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Store) configure() *embed.Config {
	cfg := embed.NewConfig()
	cfg.Dir = s.folder.path
	cfg.Name = cmp.Or(string(s.options.Name), s.folder.Name)
	cfg.InitialClusterToken = s.folder.Name
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(newLogger(s.running, s.options.Log, s.onCrash))
	cfg.PeerTLSInfo, cfg.TlsMinVersion = s.folder.tlsInfo(), "TLS1.3"
	// A survey makes the checks, without etcd's wait of 5 s after each new connection.
	cfg.StrictReconfigCheck, cfg.MaxLearners = false, model.MaxServers

	// A member must have a peer URL, but a lone one never dials or serves it.
	cfg.AdvertisePeerUrls = []url.URL{{Scheme: "https", Host: "127.0.0.1:1"}}
	cfg.InitialCluster = cfg.InitialClusterFromName(cfg.Name)
	cfg.ListenPeerUrls, cfg.ListenClientUrls, cfg.AdvertiseClientUrls = nil, nil, nil

	cfg.AutoCompactionMode = embed.CompactorModePeriodic
	cfg.AutoCompactionRetention = cmp.Or(s.options.history, history).String()
	if n := s.options.logLength; n > 0 {
		cfg.SnapshotCount, cfg.SnapshotCatchUpEntries = n, n
	}
	return cfg
}

// accept sets up a joiner's first start. It greets the members first, since etcd would take long to say little.
func (s *Store) accept(ctx context.Context, cfg *embed.Config, members []Member) error {
	var initial []string
	cfg.ClusterState, cfg.AdvertisePeerUrls = embed.ClusterStateFlagExisting, nil
	for _, m := range members {
		for _, address := range m.Addresses {
			u := peerURL(address)
			if initial = append(initial, string(m.Name)+"="+u.String()); m.Name == s.options.Name {
				cfg.AdvertisePeerUrls, s.greeter.self = append(cfg.AdvertisePeerUrls, u), m.ID
			}
		}
	}
	cfg.InitialCluster = strings.Join(initial, ",")
	var failures []string
	for _, c := range s.greeter.greetAll(ctx, members, &s.survey) {
		if c.answered() {
			return nil
		}
		failures = append(failures, c.failure.Error())
	}
	slices.Sort(failures)
	return fmt.Errorf("%w (%s): open that TCP port between the servers, or give them --advertise", ErrUnreached, strings.Join(failures, "; "))
}

func (s *Store) start(ctx context.Context) (err error) {
	if err := s.folder.takeCredential(s.options.Invitation); err != nil {
		return s.broken(err)
	}
	if s.tls, err = peerTLS(s.folder.credential); err != nil {
		return s.broken(err)
	}
	s.greeter.TLSClientConfig = s.tls.Clone()
	s.established.Store(s.folder.Established)
	cfg, joins := s.configure(), s.options.Invitation != nil && !s.folder.Established
	if joins {
		if err := s.accept(ctx, cfg, s.options.Invitation.Members); err != nil {
			return err
		}
	}
	if s.etcd, err = embed.StartEtcd(cfg); err != nil && joins {
		s.options.Log.Debug("etcd cannot start as a member", "error", err)
		return fmt.Errorf("%w, as the servers have changed meanwhile or run another version", ErrOutdated)
	} else if err != nil {
		return s.broken(err)
	}
	s.client, s.greeter.self = v3client.New(s.etcd.Server), s.ID()
	go s.supervise()
	if err := s.awaitCopy(ctx); err != nil {
		return err
	}
	if len(s.Members()) > 1 {
		err = s.servePeers()
	}
	s.surveying.Go(s.keepSurveying)
	return err
}

func (s *Store) awaitCopy(ctx context.Context) error {
	server := s.etcd.Server
	if s.folder.Invited && !s.folder.Established {
		if err := s.servePeers(); err != nil { // a copy that is far behind is sent to it
			return err
		}
	}
	retry := time.NewTicker(5 * time.Millisecond)
	defer retry.Stop()
	for {
		// Whether it is alone is known only when it has read its own log.
		if s.folder.Established && !s.isOnlyVoter() && server.CommittedIndex() > 0 && server.AppliedIndex() >= server.CommittedIndex() {
			return nil
		}
		s.campaign(ctx)
		select {
		case <-retry.C:
		case <-ctx.Done():
			return fmt.Errorf("start the store in %s: %w", s.folder.path, context.Cause(ctx))
		case <-s.running.Done():
			return context.Cause(s.running)
		case <-server.ReadyNotify():
			server.KV().Commit() // the membership must be on disk before the folder counts as established
			err := s.folder.establish()
			s.established.Store(err == nil)
			return err
		}
	}
}

func (s *Store) isOnlyVoter() bool {
	all := voters(s.Members())
	return len(all) == 1 && all[0].ID == s.ID()
}

// Failed delivers one error if etcd stops by itself, as on a full disk. Unless it is
// ErrRemoved, the process must then exit: the folder stays locked until it does.
func (s *Store) Failed() <-chan error { return s.failed }

// Close ends all requests and watches, and stops etcd. It may be called again.
func (s *Store) Close() error {
	s.close.Do(func() {
		s.stop(errClosed)
		defer s.closePort() // last, as a leader hands over through it
		s.closeErr = s.unlessCrashed(func() error {
			s.surveying.Wait()
			s.requests.Lock()
			defer s.requests.Unlock()
			if s.client != nil {
				_ = s.client.Close() // without a connection, it always reports its own cancellation
			}
			if s.etcd != nil {
				defer time.AfterFunc(handoverLimit, s.etcd.Server.HardStop).Stop()
				s.etcd.Close()
			}
			return s.folder.lock.Unlock()
		})
	})
	return s.closeErr
}

func (s *Store) supervise() {
	select {
	case <-s.running.Done():
	case <-s.etcd.Server.StopNotify():
		if s.running.Err() != nil {
			return
		}
		if s.etcd.Server.IsIDRemoved(uint64(s.ID())) || s.takeSurvey(s.running) {
			s.onRemoved()
		} else {
			s.onCrash(errors.New("etcd stopped"))
		}
	}
}

// onRemoved leaves etcd fit to be closed.
func (s *Store) onRemoved() {
	s.crash.Do(func() {
		err := ErrOutdated
		if s.established.Load() {
			s.folder.Removed = true
			err = errors.Join(ErrRemoved, s.folder.save())
		}
		s.stop(err)
		s.failed <- err
	})
}

func (s *Store) onCrash(cause error) {
	s.crash.Do(func() {
		s.crashErr = s.broken(cause)
		s.stop(s.crashErr)
		s.failed <- s.crashErr
		close(s.crashed)
	})
}

// unlessCrashed runs work, which a crash may block for ever.
func (s *Store) unlessCrashed(work func() error) error {
	select {
	case <-s.crashed:
		return s.crashErr
	default:
	}
	done := make(chan error, 1)
	go func() { done <- work() }()
	select {
	case err := <-done:
		return err
	case <-s.crashed:
		return s.crashErr
	}
}

func (s *Store) broken(cause error) error {
	return fmt.Errorf("the store in %s failed (%w): check the folder's owner and free space, and if it is damaged, %s", s.folder.path, cause, CureForLostData)
}
