package pki

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"
)

var issued = time.Date(2030, time.March, 1, 0, 0, 0, 0, time.UTC)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func issue(ca *Authority, role Role) *x509.Certificate {
	return must(ca.Issue(Subject{Role: role, Name: "name", Key: NewKey().Public().(ed25519.PublicKey)}, issued, 24*time.Hour))
}

func TestVerifyServer(t *testing.T) {
	type chain = []*x509.Certificate
	ca, other := must(must(NewAuthority()).Load()), must(must(NewAuthority()).Load())
	server := issue(ca, RoleServer)
	if err := VerifyServer(chain{server, ca.Certificate}, ca.Pin(), issued); err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]chain{
		"nothing":                 nil,
		"no CA":                   {server},
		"another cluster":         {issue(other, RoleServer), other.Certificate},
		"a stranger with our CA":  {issue(other, RoleServer), ca.Certificate},
		"a node":                  {issue(ca, RoleNode), ca.Certificate},
		"the CA as its own leaf":  {ca.Certificate, ca.Certificate},
		"an applicant's own leaf": {must(x509.ParseCertificate(must(SelfSigned(NewKey())).Certificate[0])), ca.Certificate},
	} {
		if err := VerifyServer(c, ca.Pin(), issued); err == nil || errors.As(err, new(*ClockError)) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestCertificateThroughItsLife(t *testing.T) {
	ca := must(must(NewAuthority()).Load())
	cert := issue(ca, RoleNode)
	for age, want := range map[time.Duration]struct{ clockError, renew bool }{
		-61 * time.Minute: {true, true}, -59 * time.Minute: {false, false},
		11 * time.Hour: {false, false}, 12 * time.Hour: {false, true}, 25 * time.Hour: {true, true},
	} {
		now := issued.Add(age)
		err := Verify(cert, ca.Certificate, RoleNode, now)
		if errors.As(err, new(*ClockError)) != want.clockError || (err != nil) != want.clockError || NeedsRenewal(cert, now) != want.renew {
			t.Errorf("at %v: got %v and renewal %v, want %+v", age, err, NeedsRenewal(cert, now), want)
		}
	}
}

func TestTokenAsPeoplePasteIt(t *testing.T) {
	token := NewToken(Pin{1, 2, 3})
	text := token.Reveal()
	for _, pasted := range []string{text, " " + text + "\r\n", text[:40] + "\n  " + text[40:], strings.ToUpper(text)} {
		if got, err := ParseToken(pasted); err != nil || got != token {
			t.Errorf("%q: got %v, %v", pasted, got, err)
		}
	}
	for pasted, cause := range map[string]string{
		text[:len(text)-1]: "cut short", "K10" + text[3:]: "k3s", "/var/lib/twill/token": "--token-file", token.Secret: "not a twill token",
	} {
		if _, err := ParseToken(pasted); !strings.Contains(fmt.Sprint(err), cause) || strings.Contains(err.Error(), token.Secret[:20]) {
			t.Errorf("%q: got %v, want %q and no secret", pasted, err, cause)
		}
	}
}

func TestPinAsPeoplePasteIt(t *testing.T) {
	token := NewToken(Pin{0xab, 31: 1})
	pin := token.Pin.String()
	for text, valid := range map[string]bool{
		pin: true, strings.ToUpper(pin[:9]) + "\n " + pin[9:]: true, token.Reveal(): true,
		"": false, pin[1:]: false, pin + "0": false, "x" + pin[1:]: false, Pin{}.String(): false, token.Reveal()[:90]: false,
	} {
		if got, err := ParsePin(text); (err == nil) != valid || valid && got != token.Pin {
			t.Errorf("%q gave %s, %v", text, got, err)
		}
	}
}

func TestTokenKeepsItsSecretOutOfLogs(t *testing.T) {
	token := NewToken(Pin{})
	var out bytes.Buffer
	fmt.Fprintf(&out, "%v %+v %s", token, &token, token)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("joining", "token", token)
	if strings.Contains(out.String(), token.Secret) {
		t.Errorf("the secret is in %s", &out)
	}
}

func FuzzParseToken(f *testing.F) {
	f.Add("TW1" + strings.Repeat("0f", 32) + "::abcdef." + strings.Repeat("s", 26) + "\n")
	f.Add("TW1::.")
	f.Fuzz(func(t *testing.T, s string) {
		_ = new(Pin).UnmarshalText([]byte(s))
		if token, err := ParseToken(s); err == nil {
			if again, err := ParseToken(token.Reveal()); err != nil || again != token {
				t.Fatalf("%q came back as %q, %v", token.Reveal(), again.Reveal(), err)
			}
		}
	})
}
