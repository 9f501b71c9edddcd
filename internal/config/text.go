package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/twillnet/twill/internal/model"
)

// CleanText undoes what pasting adds: byte order marks, zero-width characters,
// surrounding whitespace, and one pair of straight or curly quotes.
func CleanText(s string) string {
	s = strings.TrimSpace(plainSpaces(s))
	first, head := utf8.DecodeRuneInString(s)
	last, tail := utf8.DecodeLastRuneInString(s[head:])
	for _, quotes := range []string{`"“”„`, `'‘’‚`} {
		if strings.ContainsRune(quotes, first) && strings.ContainsRune(quotes, last) {
			return strings.TrimSpace(s[head : len(s)-tail])
		}
	}
	return s
}

// plainSpaces drops invisible characters, and makes every kind of space an ordinary one.
func plainSpaces(s string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.Is(unicode.Cf, r):
			return -1
		case unicode.Is(unicode.Zs, r):
			return ' '
		}
		return r
	}, s)
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\u0085", "\n", "\u2028", "\n", "\u2029", "\n")

// ReadText reads a file of at most limit bytes in UTF-8, UTF-16 with a byte
// order mark, or Windows-1252. It returns UTF-8 with no mark and with lines
// that end in "\n". A missing file gives an error that matches fs.ErrNotExist.
func ReadText(path string, limit int64) (string, error) {
	data, err := readAtMost(path, limit+1)
	return textOf(model.OneLine(path), data, err, limit)
}

// ReadInput is ReadText for standard input.
func ReadInput(stdin io.Reader, limit int64) (string, error) {
	data, err := io.ReadAll(io.LimitReader(stdin, limit+1))
	return textOf("standard input", data, err, limit)
}

func textOf(name string, data []byte, err error, limit int64) (string, error) {
	if err != nil {
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathErr.Err
		}
		return "", fmt.Errorf("cannot read %s (%w): check the path and its permissions", name, err)
	}
	if int64(len(data)) > limit {
		return "", fmt.Errorf("%s is larger than %d bytes: check that it is the right file", name, limit)
	}
	text, ok := decode(data)
	if !ok {
		return "", fmt.Errorf("%s is not text: check that it is the right file, and save it as UTF-8", name)
	}
	return text, nil
}

func readAtMost(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	return io.ReadAll(io.LimitReader(f, limit))
}

func decode(data []byte) (text string, ok bool) {
	unmarked := encoding.Nop
	if !utf8.Valid(data) {
		unmarked = charmap.Windows1252
	}
	data, _, err := transform.Bytes(textunicode.BOMOverride(unmarked.NewDecoder()), data)
	text = lineEnds.Replace(string(data))
	return text, err == nil && !strings.ContainsRune(text, 0)
}
