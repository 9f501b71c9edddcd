package control

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/twillnet/twill/internal/stagger"
)

// AddressLead is the head start that each of a server's addresses has on the next.
const AddressLead = 50 * time.Millisecond

// Find returns the first dialer whose server proves itself. A lone one is not tried.
func Find(ctx context.Context, dialers []*Dialer) (*Dialer, error) {
	switch len(dialers) {
	case 0:
		return nil, errors.New("no address of a server is known")
	case 1:
		return dialers[0], nil
	}
	found, failures := stagger.First(ctx, len(dialers), AddressLead, func(ctx context.Context, i int) error {
		conn, err := dialers[i].Dial(ctx, ProtocolControl)
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if found >= 0 {
		return dialers[found], nil
	}
	var texts []string
	for _, err := range failures {
		if err != nil {
			texts = append(texts, err.Error())
		}
	}
	return nil, fmt.Errorf("no address answers (%s): open TCP port %d at one, or give the servers --advertise with one that this node reaches", strings.Join(texts, "; "), dialers[0].Address.Port)
}
