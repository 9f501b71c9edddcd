package registry

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"slices"
	"time"

	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/store"
)

// Token is a join token as the store keeps it.
type Token struct {
	ID pki.TokenID `json:"id"`
	// Role is the most that the token admits a machine as.
	Role       pki.Role `json:"role"`
	SecretHash []byte   `json:"secretHash"`
	// Secret is kept only for the default token of each role, which servers
	// write to their data directories.
	Secret      string    `json:"secret,omitempty"`
	Description string    `json:"description,omitempty"`
	Created     time.Time `json:"created"`
	// Expires is zero for a token that never does.
	Expires time.Time `json:"expires,omitzero"`
}

// IsDefault reports whether servers keep the token in a file.
func (t Token) IsDefault() bool { return t.Secret != "" }

// Expired reports whether the token has run out.
func (t Token) Expired(now time.Time) bool { return !t.Expires.IsZero() && !now.Before(t.Expires) }

// TokenSpec describes a token to be made.
type TokenSpec struct {
	Role        pki.Role
	Description string
	// Lifetime is zero for a token that never expires.
	Lifetime  time.Duration
	isDefault bool
}

func mint(pin pki.Pin, spec TokenSpec) (pki.Token, Token) {
	token := pki.NewToken(pin)
	hash := sha256.Sum256([]byte(token.Secret)) // the secret has 128 bits, so it needs no slow hash
	record := Token{ID: token.ID, Role: spec.Role, SecretHash: hash[:], Description: spec.Description, Created: time.Now()}
	if spec.Lifetime > 0 {
		record.Expires = record.Created.Add(spec.Lifetime)
	}
	if spec.isDefault {
		record.Secret = token.Secret
	}
	return token, record
}

// foundTokens makes a new cluster's default tokens. It runs before the mirror follows the store.
func (r *Registry) foundTokens(ctx context.Context) error {
	for _, role := range []pki.Role{pki.RoleNode, pki.RoleServer} {
		if _, ok := r.DefaultToken(role); ok {
			continue
		}
		_, record := mint(r.ca.Pin(), TokenSpec{Role: role, isDefault: true})
		if err := write(ctx, r.store, store.Record{Kind: kindToken, Name: string(record.ID)}, record); err != nil {
			return err
		}
	}
	return r.tokens.load(ctx)
}

// Tokens lists the tokens, oldest first.
func (r *Registry) Tokens() []Token {
	return r.tokens.sorted(func(a, b Token) int { return a.Created.Compare(b.Created) })
}

// DefaultToken returns the default token of a role, unless it has been revoked.
func (r *Registry) DefaultToken(role pki.Role) (pki.Token, bool) {
	for _, t := range slices.Backward(r.Tokens()) {
		if t.IsDefault() && t.Role == role {
			return pki.Token{Pin: r.ca.Pin(), ID: t.ID, Secret: t.Secret}, true
		}
	}
	return pki.Token{}, false
}

// CreateToken makes a token. Its secret cannot be had again.
func (r *Registry) CreateToken(ctx context.Context, spec TokenSpec) (token pki.Token, record Token, err error) {
	err = retry(func() error {
		token, record = mint(r.ca.Pin(), spec)
		return r.tokens.put(ctx, string(token.ID), record, "")
	})
	return token, record, err
}

func (r *Registry) token(id pki.TokenID) (row[Token], error) {
	found, ok := r.tokens.get(string(id))
	if !ok {
		return found, Refuse(ReasonInvalid, "there is no token with that ID: 'twill token list' shows them")
	}
	return found, nil
}

// RevokeToken stops a token from admitting machines. Those it has admitted stay.
func (r *Registry) RevokeToken(ctx context.Context, id pki.TokenID) error {
	found, err := r.token(id)
	if err != nil {
		return err
	}
	return r.tokens.remove(ctx, string(id), found.version)
}

// RotateToken replaces a token with a new one of the same kind and lifetime. The
// empty ID stands for role's default token, which is made anew if it was revoked.
func (r *Registry) RotateToken(ctx context.Context, id pki.TokenID, role pki.Role) (pki.Token, Token, error) {
	r.writing.Lock()
	defer r.writing.Unlock()
	if current, ok := r.DefaultToken(role); ok && id == "" {
		id = current.ID
	}
	spec := TokenSpec{Role: role, isDefault: true}
	if id != "" {
		found, err := r.token(id)
		if err != nil {
			return pki.Token{}, Token{}, err
		}
		old := found.value
		spec = TokenSpec{Role: old.Role, Description: old.Description, isDefault: old.IsDefault()}
		if !old.Expires.IsZero() {
			spec.Lifetime = old.Expires.Sub(old.Created)
		}
		// Revoke first: whoever rotates may be shutting out a thief.
		for _, t := range r.Tokens() {
			// Servers that found a cluster at the same moment each make a default token.
			if t.ID == id || old.IsDefault() && t.IsDefault() && t.Role == old.Role {
				if err := r.RevokeToken(ctx, t.ID); err != nil {
					return pki.Token{}, Token{}, err
				}
			}
		}
	}
	return r.CreateToken(ctx, spec)
}

// Admits reports whether a token still lets machines join.
func (r *Registry) Admits(id pki.TokenID, now time.Time) bool {
	found, ok := r.tokens.get(string(id))
	return ok && !found.value.Expired(now)
}

// CheckToken returns a Refusal unless the token admits a machine in a role. It asks the
// store itself, as another server may have made or revoked the token a moment ago.
func (r *Registry) CheckToken(ctx context.Context, id pki.TokenID, secret string, role pki.Role, now time.Time) error {
	cure := "get a new one with 'twill token create' on the server"
	if role == pki.RoleServer {
		cure = "use the one in the file \"server-token\" in a server's data directory"
	}
	var token Token
	if id.IsValid() {
		record, err := r.store.Get(ctx, kindToken, string(id))
		if err == nil {
			token, err = decode[Token](record)
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	switch hash := sha256.Sum256([]byte(secret)); {
	case subtle.ConstantTimeCompare(hash[:], token.SecretHash) != 1:
		return Refuse(ReasonUnauthenticated, "the server does not accept this token, which is mistyped, revoked or rotated: %s", cure)
	case token.Expired(now):
		return Refuse(ReasonUnauthenticated, "the token expired at %s: %s", token.Expires.UTC().Format(time.RFC3339), cure)
	case token.Role != pki.RoleNode && token.Role != pki.RoleServer: // a later release may have roles with fewer rights
		return Refuse(ReasonUnauthenticated, "this token has the role %.40q, which admits no machine here: %s", token.Role, cure)
	case role == pki.RoleServer && token.Role != role:
		return Refuse(ReasonUnauthenticated, "this is a token for agents, which cannot add a server: %s, or run 'twill agent'", cure)
	}
	return nil
}
