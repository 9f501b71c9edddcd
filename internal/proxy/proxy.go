// Package proxy opens TCP connections through HTTP proxies.
package proxy

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"golang.org/x/net/http/httpproxy"
)

const maxHeaderBytes = 16 << 10

// ErrMalformed does not quote the address, which may hold a password.
var ErrMalformed = errors.New("HTTPS_PROXY is not an http:// or https:// address: correct it, with any symbols in its password percent-encoded, or list the server in NO_PROXY")

// For returns the proxy that HTTPS_PROXY and NO_PROXY call for, or nil if target is to be dialled directly.
func For(target string) (*url.URL, error) {
	config := httpproxy.FromEnvironment()
	text := strings.TrimSpace(config.HTTPSProxy)
	if text == "" {
		return nil, nil
	}
	// httpproxy takes a malformed address for none, so it is asked only about NO_PROXY.
	config.HTTPSProxy = "proxy"
	if wanted, _ := config.ProxyFunc()(&url.URL{Scheme: "https", Host: target}); wanted == nil {
		return nil, nil
	}
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	proxy, err := url.Parse(text)
	// After an unescaped '/', '?' or '#' in a password, a part of it passes for the host.
	if err != nil || proxy.Scheme != "http" && proxy.Scheme != "https" || proxy.Hostname() == "" ||
		strings.Contains(proxy.Path+proxy.RawQuery+proxy.Fragment, "@") {
		return nil, ErrMalformed
	}
	return proxy, nil
}

// Dial connects to target through proxy.
func Dial(ctx context.Context, dialer *net.Dialer, proxy *url.URL, target string) (net.Conn, error) {
	conn, err := dialer.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), proxy.Scheme)))
	if err == nil {
		if proxy.Scheme == "https" {
			conn = tls.Client(conn, &tls.Config{ServerName: proxy.Hostname()})
		}
		if err = Connect(ctx, conn, proxy.User, target); err == nil {
			return conn, nil
		}
		_ = conn.Close()
	}
	cure := "allow CONNECT to that port"
	if status, _ := errors.AsType[StatusError](err); status.wantsLogin() {
		cure = "check the user and password in HTTPS_PROXY"
	}
	return nil, fmt.Errorf("the proxy %s gave no connection to %s (%w): %s, or list the server in NO_PROXY", proxy.Host, target, err, cure)
}

// StatusError is a proxy's refusal.
type StatusError int

func (s StatusError) wantsLogin() bool {
	return s == http.StatusProxyAuthRequired || s == http.StatusUnauthorized // tinyproxy sends the latter
}

func (s StatusError) Error() string {
	if s.wantsLogin() {
		return "not authorised"
	}
	return fmt.Sprintf("status %d %s", int(s), http.StatusText(int(s)))
}

// Connect asks the proxy at the far end of conn for a tunnel to target. user may be nil.
func Connect(ctx context.Context, conn net.Conn, user *url.Userinfo, target string) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })
	defer stop()

	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: target}, Host: target, Header: http.Header{}}
	if user != nil {
		password, _ := user.Password()
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	response, err := ReadReply(conn) //nolint:bodyclose // the body is the tunnel
	switch {
	case err != nil:
		return err
	case response.StatusCode != http.StatusOK:
		return StatusError(response.StatusCode)
	case !stop():
		return ctx.Err()
	}
	return nil
}

// ReadReply reads the answer to a CONNECT, and leaves all that follows its header in conn.
func ReadReply(conn io.Reader) (*http.Response, error) {
	return http.ReadResponse(bufio.NewReader(byteByByte{io.LimitReader(conn, maxHeaderBytes)}), &http.Request{Method: http.MethodConnect})
}

// byteByByte keeps a buffer from taking the first words of a target that speaks first.
type byteByByte struct{ io.Reader }

func (r byteByByte) Read(p []byte) (int, error) { return r.Reader.Read(p[:min(len(p), 1)]) }
