#!/usr/bin/env bash
# Prints the checkout's version: its tag, or else the last tag and the commit's time and hash.
# apt and dnf must sort a later commit higher, which they would not with `git describe`.
set -euo pipefail

tag=$(git describe --tags --abbrev=0 --match 'v[0-9]*.[0-9]*.[0-9]*' 2>/dev/null) || tag=v0.0.0
dirty=
git diff --quiet HEAD || dirty=.dirty
if [ -z "$dirty" ] && grep -qxF "$tag" <<<"$(git tag --points-at HEAD)"; then
	echo "$tag"
else
	echo "$tag+$(TZ=UTC git log -1 --no-show-signature --date=format-local:%Y%m%d%H%M%S --format=%cd.g%h)$dirty"
fi
