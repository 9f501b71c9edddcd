package main

import (
	"fmt"
	"regexp"
	"strings"
	"time"
)

var (
	// tagged has a release, a pre-release, the commits since, and the mark of uncommitted changes.
	tagged   = regexp.MustCompile(`^v?(\d+\.\d+\.\d+)(?:-([0-9A-Za-z.-]+?))??(?:-(\d+-g[0-9a-f]+))?(-dirty)?$`)
	untagged = regexp.MustCompile(`^(?:([0-9a-f]{12,})(-dirty)?|dev)$`)
)

// packageVersion turns what git describes into a version that deb and rpm both take, and sort as
// the history does: "~" comes before the release, and "+" after it.
func packageVersion(described string, made time.Time) (string, error) {
	with := func(mark, part string) string {
		if part == "" {
			return ""
		}
		return mark + strings.ReplaceAll(strings.TrimPrefix(part, "-"), "-", ".")
	}
	if m := tagged.FindStringSubmatch(described); m != nil {
		return m[1] + with("~", m[2]) + with("+", m[3]) + with("+", m[4]), nil
	}
	if m := untagged.FindStringSubmatch(described); m != nil {
		return "0.0.0~" + made.Format("20060102150405") + with(".g", m[1]) + with("+", m[2]), nil
	}
	return "", fmt.Errorf("deb and rpm cannot sort the version %q: set VERSION to one such as v1.2.3 or v1.2.3-rc.1", described)
}
