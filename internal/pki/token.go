package pki

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"log/slog"
	"regexp"
	"strings"
)

// Pin is the SHA-256 of the CA's certificate.
type Pin [sha256.Size]byte

// MarshalText writes the pin in hex.
func (p Pin) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, p[:]), nil }

// UnmarshalText reads what MarshalText wrote.
func (p *Pin) UnmarshalText(text []byte) error {
	if hex.DecodedLen(len(text)) != len(p) {
		return errors.New("a CA pin has 64 hex digits")
	}
	_, err := hex.Decode(p[:], text)
	return err
}

func (p Pin) String() string { return hex.EncodeToString(p[:]) }

// ParsePin reads a pin, or takes it from a token. Its errors never repeat the text.
func ParsePin(s string) (pin Pin, _ error) {
	if token, err := ParseToken(s); err == nil {
		return token.Pin, nil
	}
	if pin.UnmarshalText([]byte(strings.Join(strings.Fields(s), ""))) != nil || pin == (Pin{}) {
		return Pin{}, errors.New("that is neither the pin of a CA, which has 64 hex digits, nor a whole token: copy the file \"token\" from a server's data directory")
	}
	return pin, nil
}

// TokenID is the public part of a token, by which it is listed and revoked.
type TokenID string

var tokenIDPattern = regexp.MustCompile(`^[a-z0-9]{6}$`)

// IsValid reports whether a token could have this ID.
func (id TokenID) IsValid() bool { return tokenIDPattern.MatchString(string(id)) }

// Token lets a machine join. It is written TW1<pin>::<id>.<secret>. The pin lets
// the machine recognise the cluster before it gives the secret away.
type Token struct {
	Pin    Pin
	ID     TokenID
	Secret string
}

// NewToken returns a random token for a cluster.
func NewToken(pin Pin) Token {
	return Token{Pin: pin, ID: TokenID(strings.ToLower(rand.Text()[:6])), Secret: strings.ToLower(rand.Text())}
}

var tokenPattern = regexp.MustCompile(`^tw1([0-9a-f]{64})::([a-z0-9]{6})\.([a-z0-9]{26})$`)

// ParseToken reads a token, also one that a terminal or a mail has wrapped.
// Its errors never repeat the text.
func ParseToken(s string) (Token, error) {
	const cure = ": copy all of it from the file \"token\" in the server's data directory, or from 'twill token create'"
	s = strings.ToLower(strings.Join(strings.Fields(s), ""))
	parts := tokenPattern.FindStringSubmatch(s)
	switch {
	case parts != nil:
		t := Token{ID: TokenID(parts[2]), Secret: parts[3]}
		return t, t.Pin.UnmarshalText([]byte(parts[1]))
	case strings.HasPrefix(s, "tw1"):
		return Token{}, errors.New("the token is cut short or mistyped" + cure)
	case strings.HasPrefix(s, "k10"):
		return Token{}, errors.New("the token is one of k3s or RKE2, and twill has its own" + cure)
	case strings.HasPrefix(s, "/"), strings.HasPrefix(s, "./"):
		return Token{}, errors.New("the token looks like a path: use --token-file for a file")
	}
	return Token{}, errors.New("the token is not a twill token, which starts with TW1" + cure)
}

// Reveal returns the whole token. It is not String, so that no log prints it by accident.
func (t Token) Reveal() string {
	return "TW1" + t.Pin.String() + "::" + string(t.ID) + "." + t.Secret
}

// IsZero reports whether no token was given.
func (t Token) IsZero() bool { return t == Token{} }

func (t Token) String() string { return string(t.ID) }

// LogValue keeps the secret out of structured logs.
func (t Token) LogValue() slog.Value { return slog.StringValue(t.String()) }
