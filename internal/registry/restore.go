package registry

import (
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// Revival is a cluster that is to live on in a new store.
type Revival struct {
	Records []store.Record
	Pin     pki.Pin
	Nodes   int
}

// Revive checks the records of a snapshot, and fits them to a store that has lost what came after.
func Revive(records []store.Record, now time.Time) (Revival, error) {
	var revival Revival
	var hasLayout bool
	for _, record := range records {
		_, err := decode[json.RawMessage](record)
		switch {
		case err != nil:
		case record.Kind == kindServer:
			continue // none is a member of the new store
		case record.Kind == kindNode:
			record.Value, err = reviveNode(record)
			revival.Nodes++
		case record.Kind == kindCluster && record.Name == caName:
			record.Value, revival.Pin, err = reviveCA(record, now)
		case record.Kind == kindCluster && record.Name == layoutName:
			_, err = decode[Layout](record)
			hasLayout = true
		}
		if err != nil {
			return Revival{}, err
		}
		revival.Records = append(revival.Records, store.Record{Kind: record.Kind, Name: record.Name, Value: slices.Clone(record.Value)})
	}
	if revival.Pin == (pki.Pin{}) || !hasLayout {
		return Revival{}, errors.New("it holds no cluster: use another")
	}
	return revival, nil
}

// reviveNode starts a new line of revisions. Or else the node would hold on to blocks that
// it was given after the snapshot, and which the new store may give to another.
func reviveNode(record store.Record) ([]byte, error) {
	n, err := decode[Node](record)
	if err != nil {
		return nil, err
	}
	n.Revision = newRevision()
	return encode(n, record.Value)
}

func reviveCA(record store.Record, now time.Time) ([]byte, pki.Pin, error) {
	stored, err := decode[pki.StoredAuthority](record)
	if err != nil {
		return nil, pki.Pin{}, err
	}
	stored.Epoch = stored.Epoch.Next(now)
	ca, err := stored.Load()
	if err != nil {
		return nil, pki.Pin{}, err
	}
	value, err := encode(stored, record.Value)
	return value, ca.Pin(), err
}
