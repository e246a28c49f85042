#!/usr/bin/env bash
# Fails if a program that was written against the release could no longer compile.
# It needs apidiff and the release's commit; `make api-check` installs the first.
set -euo pipefail

release=4df906c

cd "$(dirname "$0")/.."
export GOWORK=off
module=$(go list -m)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
	echo "check-api: this clone lacks the release's commit $release; run git fetch --unshallow" >&2
	exit 1
fi
mkdir "$scratch/release"
git archive "$release" | tar -x -C "$scratch/release"
(cd "$scratch/release" && apidiff -m -w "$scratch/release.api" "$module")
apidiff -m -w "$scratch/current.api" "$module"

# apidiff exits with 0 whatever it finds, and names each internal package that it skips.
if ! breaks=$(apidiff -m -incompatible "$scratch/release.api" "$scratch/current.api" 2>"$scratch/log"); then
	cat "$scratch/log" >&2
	exit 1
fi
if [ -n "$breaks" ]; then
	printf 'check-api: these changes break programs that were written against %s:\n%s\n' "$release" "$breaks" >&2
	exit 1
fi
echo "check-api: the exported API is compatible with $release"
