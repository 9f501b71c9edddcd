package admin

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"time"

	"golang.org/x/net/netutil"

	"github.com/twillnet/twill/internal/diagnose"
	"github.com/twillnet/twill/internal/model"
	"github.com/twillnet/twill/internal/version"
)

const (
	maxRequest     = 1 << 20
	maxConnections = 64
	requestTimeout = 30 * time.Second
)

const tooOld = "the running twill is older than this command: restart it with the new version"

// Serve answers on listener until ctx ends. agent or server is nil where the
// process is not one.
func Serve(ctx context.Context, listener net.Listener, agent Agent, server Server) error {
	mux := http.NewServeMux()
	handle(mux, "agent/status", query(func(ctx context.Context) (Status, error) { return statusOf(ctx, agent, server) }))
	handle(mux, "ask", func(ctx context.Context, q Question) (Answer, error) { return answer(ctx, q, agent, server) })
	if agent != nil {
		handle(mux, "agent/ping", agent.Ping)
		handle(mux, "agent/greet", agent.Greet)
	} else {
		refuse(mux, "agent/", "this server runs no agent: run the command on a node")
	}
	if server != nil {
		mux.Handle("/v1/server/", serverHandler(server))
	} else {
		refuse(mux, "server/", "this node is not a server: run the command on a twill server or, where those are pods, after 'kubectl -n twill-system exec ds/twill-server --'")
	}
	refuse(mux, "", tooOld)

	web := &http.Server{Handler: http.MaxBytesHandler(mux, maxRequest), ReadTimeout: requestTimeout}
	defer context.AfterFunc(ctx, func() { _ = web.Close() })()
	if err := web.Serve(netutil.LimitListener(listener, maxConnections)); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func serverHandler(server Server) http.Handler {
	mux := http.NewServeMux()
	handle(mux, "server/servers", query(server.Servers))
	handle(mux, "server/delete-server", server.DeleteServer)
	handle(mux, "server/save-snapshot", server.SaveSnapshot)
	handle(mux, "server/nodes", query(server.Nodes))
	handle(mux, "server/delete-node", server.DeleteNode)
	handle(mux, "server/clustercidrs", query(server.ClusterCIDRs))
	handle(mux, "server/apply", server.Apply)
	handle(mux, "server/delete-clustercidr", server.DeleteClusterCIDR)
	handle(mux, "server/explain", server.Explain)
	handle(mux, "server/tokens", query(server.Tokens))
	handle(mux, "server/create-token", server.CreateToken)
	handle(mux, "server/rotate-token", server.RotateToken)
	handle(mux, "server/revoke-token", server.RevokeToken)
	refuse(mux, "", tooOld)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := server.Obstacle(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		mux.ServeHTTP(w, r)
	})
}

func statusOf(ctx context.Context, agent Agent, server Server) (status Status, err error) {
	if agent != nil {
		status, err = agent.Status(ctx)
	} else {
		status = NewStatus()
		status.Ready = server.Obstacle() == nil
	}
	if server != nil {
		status.Problems = append(status.Problems, server.Problems()...)
	}
	return status, err
}

// answer does without the server for a question about this node, as its session may be what is wrong.
func answer(ctx context.Context, q Question, agent Agent, server Server) (Answer, error) {
	switch isOwn := q.Topic == AboutHealth && q.Node == ""; {
	case !isOwn && server == nil:
		return Answer{}, errors.New("only a server can ask other nodes: run the command on one, or add --kubeconfig")
	case !isOwn:
		return server.Ask(ctx, q)
	}
	var own Answer
	var cluster diagnose.Cluster
	if agent != nil {
		var err error
		if own, err = q.PutTo(ctx, agent); err != nil {
			return Answer{}, err
		}
	}
	if server != nil {
		cluster = server.Overview()
	}
	judged := q.Judged(cluster, own.Exams)
	if agent == nil {
		judged.Report.Unknown = append(judged.Report.Unknown, diagnose.Unknown{Check: "every node", Nodes: []model.NodeName{}, Why: "this server is none: add --cluster"})
	}
	return judged, nil
}

// NewStatus returns a Status whose lists are empty, rather than null in JSON.
func NewStatus() Status {
	return Status{
		Version: version.String(), Addresses: []netip.Addr{}, Blocks: []netip.Prefix{},
		Servers: []ServerLink{}, Relays: []Relay{}, Peers: []Peer{},
	}
}

func query[Out any](f func(context.Context) (Out, error)) func(context.Context, struct{}) (Out, error) {
	return func(ctx context.Context, _ struct{}) (Out, error) { return f(ctx) }
}

func handle[In, Out any](mux *http.ServeMux, name string, f func(context.Context, In) (Out, error)) {
	mux.HandleFunc("POST /v1/"+name, func(w http.ResponseWriter, r *http.Request) {
		var in In
		var out Out
		err := json.NewDecoder(r.Body).Decode(&in)
		if err == nil {
			out, err = f(r.Context(), in)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_ = json.NewEncoder(w).Encode(out) // the caller has gone
	})
}

func refuse(mux *http.ServeMux, prefix, message string) {
	mux.HandleFunc("/v1/"+prefix, func(w http.ResponseWriter, _ *http.Request) { http.Error(w, message, http.StatusNotFound) })
}
