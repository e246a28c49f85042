#!/usr/bin/env bash
# Fails if a program that follows the user docs of a release could no longer compile.
set -euo pipefail

cd "$(dirname "$0")/.."
export GOWORK=off

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for release in 4df906c c981680; do
	if ! git show "$release:examples/library/main.go" >"$scratch/main.go"; then
		echo "check-api: this clone lacks the release's commit $release; run git fetch --unshallow" >&2
		exit 1
	fi
	go build -o /dev/null "$scratch/main.go"
done
go build scripts/testdata/documented.go
echo "check-api: the released example and the documented names still compile"
