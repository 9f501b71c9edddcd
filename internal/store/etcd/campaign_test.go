package etcd

import (
	"log/slog"
	"strconv"
	"testing"
)

// etcd compacts after replaying 100 entries. A campaign that came too soon would meet that only now and then.
func TestALoneMemberRestartsOnALogThatItCompacts(t *testing.T) {
	options := Options{Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}
	for start := range 10 {
		s, err := Open(t.Context(), options)
		must(t, err)
		for i := 0; start == 0 && i < 150; i++ {
			put(t, s, strconv.Itoa(i))
		}
		_, err = s.Get(t.Context(), "k", "149")
		must(t, err)
		must(t, s.Close())
	}
}
