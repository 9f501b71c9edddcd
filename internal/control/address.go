// Package control connects agents to servers: twill's mutual TLS over any byte
// stream, and the protocols that run inside it.
package control

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"unicode"

	"github.com/twillnet/twill/internal/model"
)

// Host is an IP address or a DNS name.
type Host string

// ParseHost checks a host, and gives it one spelling.
func ParseHost(s string) (Host, error) {
	s = strings.TrimSpace(s)
	if addr, err := netip.ParseAddr(strings.Trim(s, "[]")); err == nil && addr.Zone() == "" && !addr.Unmap().IsUnspecified() && !addr.IsMulticast() {
		return Host(addr.Unmap().String()), nil
	}
	name, err := model.ParseNodeName(strings.ReplaceAll(strings.TrimSuffix(s, "."), "_", "0"))
	if err != nil || strings.ContainsFunc(s, unicode.IsSpace) || strings.Trim(string(name), "0123456789.") == "" {
		return "", fmt.Errorf("%.80q is neither a host's IP address nor a DNS name: give one, with no scheme or port", s)
	}
	return Host(strings.ToLower(s)), nil
}

// Address is where a server listens.
type Address struct {
	Host Host
	Port uint16
	// Path matters only to a reverse proxy.
	Path string
}

// ParseAddress reads https://HOST:PORT, in which the scheme and the port may be
// left out. Its errors never repeat the text, which may be a misplaced token.
func ParseAddress(s string) (Address, error) {
	const cure = ": write it as https://HOST:7350"
	if addr, err := netip.ParseAddr(s); err == nil && addr.Is6() {
		s = "[" + s + "]"
	}
	if !strings.Contains(s, "://") {
		s = "https://" + s
	}
	u, err := url.Parse(s)
	if err != nil || u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return Address{}, errors.New("the server address is malformed" + cure)
	}
	if u.Scheme != "https" {
		return Address{}, errors.New("twill servers speak only https" + cure)
	}
	a := Address{Port: model.DefaultServerPort, Path: strings.TrimRight(u.EscapedPath(), "/")}
	if a.Host, err = ParseHost(u.Hostname()); err != nil {
		return Address{}, errors.New("the server address has no valid host" + cure)
	}
	if u.Port() != "" {
		port, err := strconv.ParseUint(u.Port(), 10, 16)
		if err != nil || port == 0 {
			return Address{}, errors.New("the server's port is not between 1 and 65535" + cure)
		}
		a.Port = uint16(port)
	}
	return a, nil
}

// IsZero reports whether no address was given.
func (a Address) IsZero() bool { return a == Address{} }

// HostPort is what is dialled.
func (a Address) HostPort() string {
	return net.JoinHostPort(string(a.Host), strconv.Itoa(int(a.Port)))
}

func (a Address) String() string {
	if a.IsZero() {
		return ""
	}
	return "https://" + a.HostPort() + a.Path
}

// MarshalText writes the address as a URL.
func (a Address) MarshalText() ([]byte, error) { return []byte(a.String()), nil }

// UnmarshalText is ParseAddress.
func (a *Address) UnmarshalText(text []byte) (err error) {
	*a, err = ParseAddress(string(text))
	return err
}
