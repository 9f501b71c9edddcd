package flannel

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// NetConfName is the key in flannel's ConfigMap, and the name of its file.
const NetConfName = "net-conf.json"

// MaxNetConfSize is far above that of any real one.
const MaxNetConfSize = 64 << 10

// NetConf is what matters of a net-conf.json.
type NetConf struct {
	// Networks are the pod ranges, IPv4 first.
	Networks      []netip.Prefix
	Backend       string
	DirectRouting bool
}

// ParseNetConf takes keys in any case, as flanneld does.
func ParseNetConf(text string) (NetConf, error) {
	if len(text) > MaxNetConfSize {
		return NetConf{}, fmt.Errorf("it is larger than %d KiB", MaxNetConfSize>>10)
	}
	file := struct {
		Network, IPv6Network   string
		EnableIPv4, EnableIPv6 bool
		Backend                struct {
			Type          string
			DirectRouting bool
		}
	}{EnableIPv4: true}
	if err := json.Unmarshal([]byte(strings.TrimPrefix(text, "\ufeff")), &file); err != nil {
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			return NetConf{}, fmt.Errorf("%s cannot be a JSON %s", cmp.Or(wrong.Field, "the whole file"), wrong.Value)
		}
		return NetConf{}, fmt.Errorf("it is not JSON (%w)", err)
	}
	conf := NetConf{Backend: cmp.Or(strings.ToLower(strings.TrimSpace(file.Backend.Type)), "udp"), DirectRouting: file.Backend.DirectRouting} // flanneld's default
	for _, family := range []struct {
		key, text string
		on, is4   bool
	}{{"Network", file.Network, file.EnableIPv4, true}, {"IPv6Network", file.IPv6Network, file.EnableIPv6, false}} {
		prefix, err := netip.ParsePrefix(strings.TrimSpace(family.text))
		switch {
		case !family.on:
		case err != nil || prefix.Addr().Is4() != family.is4 || prefix.Addr().Is4In6():
			return NetConf{}, fmt.Errorf("its %s, %.60q, is not a range of that family", family.key, family.text)
		default:
			conf.Networks = append(conf.Networks, prefix.Masked())
		}
	}
	if len(conf.Networks) == 0 {
		return NetConf{}, errors.New("it enables neither IPv4 nor IPv6")
	}
	return conf, nil
}
