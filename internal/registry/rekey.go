package registry

import (
	"slices"

	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// WithNewCA returns the cluster with another CA, and with new default tokens in place of all that it had.
// Its nodes stay, as they are known by keys whose private halves the store never had.
func (r Revival) WithNewCA() (Revival, error) {
	stored, err := pki.NewAuthority()
	if err != nil {
		return Revival{}, err
	}
	ca, err := stored.Load()
	if err != nil {
		return Revival{}, err
	}
	r.Pin = ca.Pin()
	r.Records = slices.DeleteFunc(slices.Clone(r.Records), func(record store.Record) bool {
		return record.Kind == kindToken || record.Kind == kindCluster && record.Name == caName
	})
	add := func(kind store.Kind, name string, value any) {
		data, _ := encode(value, nil) // these types all have a JSON form
		r.Records = append(r.Records, store.Record{Kind: kind, Name: name, Value: data})
	}
	add(kindCluster, caName, stored)
	for _, role := range []pki.Role{pki.RoleNode, pki.RoleServer} {
		_, token := mint(r.Pin, TokenSpec{Role: role, isDefault: true})
		add(kindToken, string(token.ID), token)
	}
	return r, nil
}
