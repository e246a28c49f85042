#!/usr/bin/env bash
# Writes the licences and notices of all that is linked into one platform's consulhook.
# usage: third-party-notices.sh GOOS GOARCH FILE
set -euo pipefail

export GOOS=$1 GOARCH=$2 CGO_ENABLED=0
file=$3
GOROOT=$(go env GOROOT)
export GOROOT
module=$(go list -m)

scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT

# This fails on a licence that it does not know. Unlike `report`, it needs no network.
if ! go-licenses save ./cmd/consulhook --ignore "$module" --save_path "$scratch/saved" 2>"$scratch/log"; then
	cat "$scratch/log" >&2
	exit 1
fi

# section TITLE FILE
section() {
	printf '\n======== %s ========\n\n' "$1"
	cat "$2"
}

mkdir -p "$(dirname "$file")"
{
	echo "consulhook for $GOOS/$GOARCH contains Go's standard library ($(go env GOVERSION)) and the Go modules"
	echo "below, unchanged. To get a module's source, run: go mod download MODULE@VERSION"
	echo
	go list -deps -f '{{with .Module}}{{if not .Main}}{{.Path}}@{{.Version}}{{end}}{{end}}' ./cmd/consulhook | LC_ALL=C sort -u
	section "Go's standard library: LICENSE" "$GOROOT/LICENSE"
	packages=$(go list -deps -f '{{.ImportPath}}/' ./cmd/consulhook)
	# For some licences, go-licenses saves the module's whole source, with the licences of parts that are not linked.
	cd "$scratch/saved"
	find . -type f ! -name '*.go' | grep -iE '/((un)?licen[cs]e|copying|notice)[^/]*$' | LC_ALL=C sort | while IFS= read -r notice; do
		notice=${notice#./}
		if [[ $packages == *$'\n'"${notice%/*}/"* ]]; then
			section "${notice%/*}: ${notice##*/}" "$notice"
		fi
	done
} >"$file"
