package nomad

import (
	"strings"

	"golang.org/x/mod/semver"
)

// Before reports whether a version, such as "1.11.3+ent", is older than another,
// such as "1.10". A pre-release counts as its release, and text that is not a
// version is never older.
func Before(version, other string) bool {
	release, _, _ := strings.Cut("v"+strings.TrimPrefix(version, "v"), "-")
	return semver.IsValid(release) && semver.Compare(release, "v"+other) < 0
}
