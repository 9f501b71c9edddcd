// Package pki is the cluster's certificate authority, and the tokens that pin it.
// Certificates are checked by role and key, never by address.
package pki

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"
)

// Role is what a certificate's holder may do.
type Role string

// The roles.
const (
	RoleServer Role = "server"
	RoleNode   Role = "node"
)

// clockSlack is how far a machine's clock may be behind the issuer's.
const clockSlack = time.Hour

// Forever is RFC 5280's way to say that a certificate does not expire.
var Forever = time.Date(9999, time.December, 31, 23, 59, 59, 0, time.UTC)

// Epoch grows with each restore of the cluster. Every certificate bears its issuer's, so a node can tell
// the servers from before a restore, and show them proof that they have been replaced.
type Epoch uint64

// EpochOf returns that of a certificate, which may be nil.
func EpochOf(cert *x509.Certificate) Epoch {
	if cert == nil {
		return 0
	}
	epoch, _ := strconv.ParseUint(cert.Subject.SerialNumber, 10, 64) // it has none before the first restore
	return Epoch(epoch)
}

// Next goes by the clock too, as one snapshot may be restored twice.
func (e Epoch) Next(now time.Time) Epoch { return max(e+1, Epoch(max(0, now.UnixMilli()))) }

// Authority issues the cluster's certificates.
type Authority struct {
	Certificate *x509.Certificate
	key         ed25519.PrivateKey
	epoch       Epoch
}

// StoredAuthority is an Authority as the store keeps it.
type StoredAuthority struct {
	Certificate []byte `json:"certificate"`
	Seed        []byte `json:"seed"`
	Epoch       Epoch  `json:"epoch,omitempty"`
}

// NewAuthority makes the CA of a new cluster. It never expires: every token and
// node pins it, so its end would mean a visit to every node.
func NewAuthority() (StoredAuthority, error) {
	key := NewKey()
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "twill CA"},
		NotBefore: time.Unix(0, 0), NotAfter: Forever,
		KeyUsage: x509.KeyUsageCertSign, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return StoredAuthority{Certificate: der, Seed: key.Seed()}, err
}

// Load parses a stored CA.
func (s StoredAuthority) Load() (*Authority, error) {
	cert, err := x509.ParseCertificate(s.Certificate)
	if err != nil {
		return nil, fmt.Errorf("stored CA: %w", err)
	}
	if len(s.Seed) != ed25519.SeedSize {
		return nil, errors.New("stored CA has a malformed key")
	}
	return &Authority{Certificate: cert, key: ed25519.NewKeyFromSeed(s.Seed), epoch: s.Epoch}, nil
}

// NewKey returns a random identity key.
func NewKey() ed25519.PrivateKey {
	_, key, _ := ed25519.GenerateKey(nil) // the system's randomness never fails
	return key
}

// Pin returns what tokens carry to identify this CA.
func (a *Authority) Pin() Pin { return sha256.Sum256(a.Certificate.Raw) }

// Subject is whom a certificate is for.
type Subject struct {
	Role Role
	Name string
	Key  ed25519.PublicKey
}

// Issue returns a certificate that is good from now for lifetime.
func (a *Authority) Issue(s Subject, now time.Time, lifetime time.Duration) (*x509.Certificate, error) {
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: s.Name, OrganizationalUnit: []string{string(s.Role)}},
		NotBefore: now.Add(-clockSlack), NotAfter: now.Add(lifetime),
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}
	if a.epoch != 0 {
		template.Subject.SerialNumber = strconv.FormatUint(uint64(a.epoch), 10)
	}
	if s.Role == RoleServer {
		template.ExtKeyUsage = append(template.ExtKeyUsage, x509.ExtKeyUsageServerAuth)
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.Certificate, s.Key, a.key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// IsSupersededBy reports whether a certificate is from this CA as a later restore has it.
func (a *Authority) IsSupersededBy(cert *x509.Certificate) bool {
	return EpochOf(cert) > a.epoch && cert.CheckSignatureFrom(a.Certificate) == nil
}

// Lifetime returns how long a certificate was issued for.
func Lifetime(cert *x509.Certificate) time.Duration {
	return cert.NotAfter.Sub(cert.NotBefore) - clockSlack
}

// NeedsRenewal reports whether half of a certificate's life is over, or the
// clock has been set back to before its start.
func NeedsRenewal(cert *x509.Certificate, now time.Time) bool {
	return now.Before(cert.NotBefore) || !now.Before(cert.NotAfter.Add(-Lifetime(cert)/2))
}

// SelfSigned returns a certificate with which a machine that has none from the
// CA proves, in the TLS handshake, that it holds key.
func SelfSigned(key ed25519.PrivateKey) (tls.Certificate, error) {
	template := &x509.Certificate{NotBefore: time.Unix(0, 0), NotAfter: Forever, Subject: pkix.Name{CommonName: "twill applicant"}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

// ErrForeign means that a certificate is not from the expected CA.
var ErrForeign = errors.New("certificate is from another CA")

// ClockError means that a certificate is sound, but not at the time on the clock.
type ClockError struct{ Now, NotBefore, NotAfter time.Time }

func (e *ClockError) Error() string {
	return fmt.Sprintf("the clock here says %s, but the certificate is valid from %s to %s: set the clock on this machine or on the server",
		e.Now.UTC().Format(time.RFC3339), e.NotBefore.UTC().Format(time.RFC3339), e.NotAfter.UTC().Format(time.RFC3339))
}

// Verify checks that ca issued cert for role, and that it is valid at now.
func Verify(cert, ca *x509.Certificate, role Role, now time.Time) error {
	if cert.CheckSignatureFrom(ca) != nil {
		return ErrForeign
	}
	if !slices.Equal(cert.Subject.OrganizationalUnit, []string{string(role)}) {
		return fmt.Errorf("certificate is not that of a twill %s", role)
	}
	if now.Before(cert.NotBefore) || now.After(cert.NotAfter) {
		return &ClockError{Now: now, NotBefore: cert.NotBefore, NotAfter: cert.NotAfter}
	}
	return nil
}

// VerifyServer checks the chain that a server presented: its own certificate,
// then the CA's, which must match pin.
func VerifyServer(chain []*x509.Certificate, pin Pin, now time.Time) error {
	if len(chain) != 2 || sha256.Sum256(chain[1].Raw) != pin {
		return ErrForeign
	}
	return Verify(chain[0], chain[1], RoleServer, now)
}
