package internal_test

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// anchorsOf returns those that a page's headings get.
func anchorsOf(page string) (anchors []string) {
	for _, heading := range regexp.MustCompile(`(?m)^#+ (.*)$`).FindAllStringSubmatch(page, -1) {
		plain := regexp.MustCompile(`[^-\w ]`).ReplaceAllString(strings.ToLower(heading[1]), "")
		anchors = append(anchors, strings.ReplaceAll(plain, " ", "-"))
	}
	return anchors
}

func TestEveryLinkOfTheManualLeadsSomewhere(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	pages, _ := filepath.Glob("../docs/*.md") // the pattern is sound
	if err != nil || len(pages) == 0 {
		t.Fatal(pages, err)
	}
	for _, page := range append(pages, "../README.md") {
		if name, inDocs := strings.CutPrefix(page, "../docs/"); inDocs && !strings.Contains(string(readme), "](docs/"+name+") |") {
			t.Errorf("the README's table lacks %s", name)
		}
		text, _ := os.ReadFile(page) // it has just been listed
		for _, link := range regexp.MustCompile(`\]\(([^)#:]*)#?([^):]*)\)`).FindAllStringSubmatch(string(text), -1) {
			path := page
			if link[1] != "" {
				path = filepath.Join(filepath.Dir(page), link[1])
			}
			if target, err := os.ReadFile(path); err != nil || link[2] != "" && !slices.Contains(anchorsOf(string(target)), link[2]) {
				t.Errorf("%s has a link to %s#%s, which does not exist", page, link[1], link[2])
			}
		}
	}
}
