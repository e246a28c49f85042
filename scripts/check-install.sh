#!/usr/bin/env bash
# Proves each way to install, outside the checkout: the archives in dist/, and
# `go install` and the library from a clone of the last commit.
# It needs consul and nomad; `make install-check` sees to them and to dist/.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
dist=$checkout/dist
module=github.com/consulhook/consulhook

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export GOWORK=off

fail() {
	echo "check-install: $*" >&2
	exit 1
}

# expect TEXT COMMAND...: the command succeeds and prints the text.
expect() {
	local text=$1 output
	shift
	output=$("$@") || fail "$* failed: $output"
	[[ $output == *"$text"* ]] || fail "$* did not print '$text', but: $output"
}

# unpack OS ARCH: checks that platform's archive, and leaves it in the folder OS_ARCH.
unpack() {
	local folder=$1_$2 program=consulhook archive=consulhook_${version}_$1_$2 others
	mkdir "$folder"
	if [ "$1" = windows ]; then
		archive+=.zip program+=.exe
		unzip -q "$dist/$archive" -d "$folder"
	else
		archive+=.tar.gz
		tar -xzf "$dist/$archive" -C "$folder"
	fi
	expect "$archive" cat "$dist/checksums.txt"
	for setting in "GOOS=$1" "GOARCH=$2" CGO_ENABLED=0; do
		expect "$setting" go version -m "$folder/$program"
	done
	[ -f "$folder/docs/install.md" ] || fail "$archive lacks the manual"
	others=$(find "$folder" -type f ! -path "$folder/$program" -size +1024k)
	[ -z "$others" ] || fail "$archive ships more than consulhook and its manual: $others"
}

# try CONSULHOOK FOLDER [VERSION]: runs the program on the example in that folder.
try() {
	expect "consulhook ${3:-}" "$1" version
	for shell in bash zsh fish powershell; do
		expect __complete "$1" completion "$shell"
	done
	expect smoke "$1" __complete smo
	expect PASS "$1" smoke "$2/examples/shop.nomad.hcl"
}

echo "== The archives"
[ -f "$dist/checksums.txt" ] || fail "there is no dist/checksums.txt; run \`make dist\`"
(cd "$dist" && shasum -a 256 -c checksums.txt)
version=$(sed -n 's/.* consulhook_\(.*\)_linux_amd64\.tar\.gz$/\1/p' "$dist/checksums.txt")
for os in linux darwin windows; do
	for arch in amd64 arm64; do
		unpack "$os" "$arch"
	done
done
host=$scratch/$(go env GOHOSTOS)_$(go env GOHOSTARCH)
try "$host/consulhook" "$host" "$version "

echo "== go install, in a clone"
git clone --quiet "file://$checkout" clone
(cd clone && GOBIN=$scratch/bin go install ./cmd/consulhook)
try bin/consulhook clone

echo "== The library, from another module"
cp -R clone/examples/library program
cd program
go mod init example.com/program
go mod edit "-require=$module@v0.0.0" "-replace=$module=../clone"
go mod tidy
go build
recorded=../clone/testdata/cases/group-and-task-name
# shellcheck disable=SC2016 # the variable is Nomad's
expect 'service "${NOMAD_GROUP_NAME}" logs in as "web"' ./program "$recorded/alloc.json" "$recorded/node.json"

echo "PASS: consulhook $version installs from an archive, from a clone and as a library"
