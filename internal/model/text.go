package model

import (
	"strings"
	"unicode"
)

// maxLine is in characters.
const maxLine = 600

// Printable keeps text from outside from steering a terminal. What cannot be printed becomes a space.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return ' '
		}
		return r
	}, text)
}

// OneLine is Printable for text that is quoted in a message: it also bounds the length, and keeps both ends.
func OneLine(text string) string {
	runes := []rune(strings.Join(strings.Fields(Printable(text)), " "))
	if len(runes) > maxLine {
		return string(runes[:maxLine/2]) + "…" + string(runes[len(runes)-maxLine/2:])
	}
	return string(runes)
}
