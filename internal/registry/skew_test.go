package registry

import (
	"bytes"
	"net/netip"
	"testing"
	"time"

	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// This file plays the next release, which has written to the store before a roll-back or beside this one.

func amend(t *testing.T, s store.Store, kind store.Kind, name, from, to string) {
	t.Helper()
	record := must(s.Get(t.Context(), kind, name))
	if !bytes.Contains(record.Value, []byte(from)) {
		t.Fatalf("%s lacks %s", record.Value, from)
	}
	record.Kind, record.Value = kind, bytes.Replace(record.Value, []byte(from), []byte(to), 1)
	must(s.Put(t.Context(), record))
}

func TestFieldsOfALaterReleaseOutliveThisOne(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(), t.Context()
	first := must(Open(ctx, options(s, roomy)))
	stop := run(t, first)
	n := must(first.Admit(ctx, machine("n"), nil))
	stop()
	const added = `"later":true`
	amend(t, s, kindNode, "n", `"data":{`, `"data":{`+added+`,`)
	amend(t, s, kindCluster, caName, `"data":{`, `"data":{`+added+`,`)
	amend(t, s, kindCluster, layoutName, `"ranges":[{`, `"ranges":[{`+added+`,`)
	must(s.Put(ctx, store.Record{Kind: "later", Name: "x", Value: []byte(`{"version":1,"data":[]}`)}))

	// Each way in which a record is rewritten: at the start, while running, and by a restore.
	o := options(s, roomy)
	o.Layout = func(stored *Layout) (Layout, error) {
		return Layout{Ranges: stored.Ranges, Services: []netip.Prefix{netip.MustParsePrefix("10.96.0.0/16")}}, nil
	}
	r := must(Open(ctx, o))
	run(t, r)
	if err := r.SetProfile(ctx, n.ID(), Profile{Version: "v1"}); err != nil {
		t.Fatal(err)
	}
	if err := r.changeLayout(ctx, func(l *Layout) error { l.Ranges[0].UID = "uid"; return nil }); err != nil {
		t.Fatal(err)
	}
	unknown := must(s.Get(ctx, "later", "x"))
	unknown.Kind = "later"
	kept := 0
	for _, record := range must(Revive(append(exportAll(ctx, s), unknown), time.Now())).Records {
		switch record.Kind {
		case kindNode, kindCluster:
			if kept++; !bytes.Contains(record.Value, []byte(added)) {
				t.Errorf("%s/%s has lost a field: %s", record.Kind, record.Name, record.Value)
			}
		case unknown.Kind:
			kept++
		}
	}
	if now := must(r.Member(n.IdentityKey)); kept != 4 || now.Profile.Version != "v1" || r.Layout().Ranges[0].UID != "uid" {
		t.Errorf("%d of 4 records were restored, and the changes gave %+v and %+v", kept, now, r.Layout())
	}
}

func TestATokenOfALaterRoleAdmitsNothing(t *testing.T) {
	t.Parallel()
	s := newStore()
	r := start(t, s, tight)
	token, _ := r.DefaultToken(pki.RoleNode)
	amend(t, s, kindToken, string(token.ID), `"role":"node"`, `"role":"viewer"`)
	wantRefusal(t, r.CheckToken(t.Context(), token.ID, token.Secret, pki.RoleNode, time.Now()), ReasonUnauthenticated, "admits no machine")
}
