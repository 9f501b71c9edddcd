package etcd

import (
	"context"
	"expvar"

	"go.etcd.io/raft/v3"
	"go.etcd.io/raft/v3/raftpb"
)

// campaign spares a lone member the random wait of up to a second before it
// elects itself. Shorter timeouts would do that too, but could not be raised
// again when distant members join.
func (s *Store) campaign(ctx context.Context) {
	server := s.etcd.Server
	if server.Lead() != 0 || !s.isOnlyVoter() || !s.raftHasReplayed() {
		return
	}
	self := uint64(server.MemberID())
	// If this is refused or ignored, the ordinary election still happens.
	_ = server.Process(ctx, &raftpb.Message{Type: raftpb.MsgTimeoutNow.Enum(), From: &self, To: &self})
}

// raftHasReplayed asks raft itself. etcd compacts the entries that it has replayed before it tells raft
// of them, and a campaign in between panics as it looks for them.
func (s *Store) raftHasReplayed() bool {
	// etcd exports this in no other way. It is of the member that this process started last.
	read, found := expvar.Get("raft.status").(expvar.Func)
	if !found {
		return false
	}
	status, _ := read().(raft.Status)
	return status.ID == uint64(s.ID()) && status.Applied >= status.GetCommit()
}
