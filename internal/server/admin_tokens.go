package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"github.com/twillnet/twill/internal/admin"
	"github.com/twillnet/twill/internal/datadir"
	"github.com/twillnet/twill/internal/pki"
	"github.com/twillnet/twill/internal/registry"
	"github.com/twillnet/twill/internal/statefile"
)

func describeToken(t registry.Token) admin.Token {
	return admin.Token{
		ID: t.ID, Role: t.Role, Default: t.IsDefault(), Description: t.Description,
		Created: t.Created, Expires: t.Expires, Expired: t.Expired(time.Now()),
	}
}

// Tokens lists the tokens, without their secrets.
func (s *Server) Tokens(context.Context) ([]admin.Token, error) {
	tokens := []admin.Token{}
	for _, t := range s.registry.Tokens() {
		tokens = append(tokens, describeToken(t))
	}
	return tokens, nil
}

const maxDescription = 200

// CreateToken makes a token.
func (s *Server) CreateToken(ctx context.Context, r admin.TokenRequest) (admin.Token, error) {
	if r.Lifetime < 0 {
		return admin.Token{}, errors.New("a token's lifetime cannot be negative: give one such as 24h, or 0 for no limit")
	}
	if len(r.Description) > maxDescription || strings.ContainsFunc(r.Description, unicode.IsControl) {
		return admin.Token{}, fmt.Errorf("the description is not one line of at most %d bytes: shorten it", maxDescription)
	}
	return s.issued(s.registry.CreateToken(ctx, registry.TokenSpec{Role: r.Role, Lifetime: r.Lifetime, Description: r.Description}))
}

// RotateToken replaces a token.
func (s *Server) RotateToken(ctx context.Context, r admin.TokenRequest) (admin.Token, error) {
	return s.issued(s.registry.RotateToken(ctx, r.ID, r.Role))
}

func (s *Server) issued(token pki.Token, record registry.Token, err error) (admin.Token, error) {
	if err := errors.Join(err, s.writeTokenFiles()); err != nil {
		return admin.Token{}, err
	}
	s.log.Info("token made", "token", token.ID)
	out := describeToken(record)
	out.Token = token.Reveal()
	return out, nil
}

// RevokeToken stops a token from admitting machines.
func (s *Server) RevokeToken(ctx context.Context, id pki.TokenID) (pki.TokenID, error) {
	if err := s.registry.RevokeToken(ctx, id); err != nil {
		return "", err
	}
	s.log.Info("token revoked", "token", id)
	return id, s.writeTokenFiles()
}

func (s *Server) tokenPath(role pki.Role) string {
	if role == pki.RoleServer {
		return filepath.Join(s.config.DataDir, datadir.ServerTokenFile)
	}
	return filepath.Join(s.config.DataDir, datadir.TokenFile)
}

// writeTokenFiles makes the files agree with the store.
func (s *Server) writeTokenFiles() error {
	s.tokenFilesMu.Lock()
	defer s.tokenFilesMu.Unlock()
	for _, role := range []pki.Role{pki.RoleNode, pki.RoleServer} {
		var err error
		if token, ok := s.registry.DefaultToken(role); ok {
			err = statefile.Write(s.tokenPath(role), []byte(token.Reveal()+"\n"), 0o600)
		} else if err = os.Remove(s.tokenPath(role)); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}
