#!/usr/bin/env bash
# Proves each way to install, outside the checkout: the packages and archives in dist/, and
# `go install` and the library from a clone of the last commit.
# It needs dpkg. It also needs consul, nomad and rpm; `make install-check` sees to those and to dist/.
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

# check_notices PROGRAM FILE: the file has a licence for each module that the program says it contains.
check_notices() {
	local modules name version
	expect "Go's standard library: LICENSE" cat "$2"
	modules=$(go version -m "$1" | awk '$1 == "dep" {print $2, $3}')
	[ -n "$modules" ] || fail "$1 lists no modules"
	while read -r name version; do
		grep -qxF "$name@$version" "$2" || fail "$2 does not list $name@$version"
		grep -qiE "^======== $name(/[^:]*)?: (licen|copying)" "$2" || fail "$2 lacks the licence of $name"
	done <<<"$modules"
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
	check_notices "$folder/$program" "$folder/THIRD_PARTY_NOTICES.txt"
	others=$(find "$folder" -type f ! -path "$folder/$program" -size +1024k)
	[ -z "$others" ] || fail "$archive ships more than consulhook and its manual: $others"
}

# check_deb ARCH: the package holds what that platform's archive does. It is left in the folder deb_ARCH.
check_deb() {
	local folder=deb_$1 archive=linux_$1 package=consulhook_${version}_linux_$1.deb unexpected
	expect "$package" cat "$dist/checksums.txt"
	expect "$1" dpkg-deb --field "$dist/$package" Architecture
	dpkg-deb --extract "$dist/$package" "$folder"
	cmp "$archive/consulhook" "$folder/usr/bin/consulhook"
	diff -r "$archive/examples/systemd" "$folder/usr/lib/systemd/system"
	diff -r --exclude consulhook "$archive" "$folder/usr/share/consulhook"
	# A link in /etc would enable a unit, and a file there would replace the operator's.
	unexpected=$(cd "$folder" && find . ! -type d ! -path './usr/*' -o -perm /022)
	[ -z "$unexpected" ] || fail "$package has files outside /usr, or that others can write: $unexpected"
}

# check_rpm ARCH RPM_ARCH: the package lists the same files as the .deb, with the same content and modes.
check_rpm() {
	local package=consulhook_${version}_linux_$1.rpm rpm=(rpm --dbpath "$scratch/rpmdb")
	expect "$package" cat "$dist/checksums.txt"
	expect "digests OK" "${rpm[@]}" --checksig "$dist/$package"
	rpm+=(--query --package "$dist/$package" --queryformat)
	expect "consulhook $2" "${rpm[@]}" '%{NAME} %{ARCH}'
	expect "drwx------ /etc/consulhook" "${rpm[@]}" '[%{FILEMODES:perms} %{FILENAMES}\n]'
	diff <("${rpm[@]}" '[%{FILEMODES:perms} %{FILEUSERNAME} .%{FILENAMES}\n]' | grep -v ^d | sort) \
		<(cd "deb_$1" && find . ! -type d -printf '%M root %p\n' | sort)
	"${rpm[@]}" '[%{FILEDIGESTS}  .%{FILENAMES}\n]' | grep -v '^ ' | (cd "deb_$1" && shasum -a 256 --check --quiet)
}

# check_upgrade PACKAGE: in an empty root folder, the operator's files outlast an upgrade and a purge,
# and an upgrade enables the socket only where the proxy is enabled.
check_upgrade() {
	local root=$scratch/root file kept=(etc/consulhook/proxy.env var/lib/consulhook/ledger.db/allocation.json)
	local dpkg=(dpkg "--root=$root" "--log=$scratch/dpkg.log" "--force-not-root,script-chrootless,bad-path")
	mkdir -p "$root"/var/lib/{dpkg,consulhook/ledger.db}
	local socket=$root/etc/systemd/system/sockets.target.wants/consulhook-proxy.socket
	"${dpkg[@]}" --install "$1"
	expect 700 stat -c %a "$root/etc/consulhook"
	for file in "${kept[@]}"; do
		echo "$file" >"$root/$file"
	done
	[ ! -L "$socket" ] || fail "a first install enabled the socket"
	mkdir -p "$root/etc/systemd/system/multi-user.target.wants"
	ln -s /usr/lib/systemd/system/consulhook-proxy.service "$root/etc/systemd/system/multi-user.target.wants/"
	# dpkg takes the same steps for the same version as for a later one.
	"${dpkg[@]}" --install "$1"
	if command -v systemctl >/dev/null; then
		[ -L "$socket" ] || fail "an upgrade did not enable the socket of an enabled proxy"
	else
		echo "check-install: there is no systemctl, so the enabling of the socket was not checked" >&2
	fi
	"${dpkg[@]}" --purge consulhook
	[ ! -e "$root/usr/bin/consulhook" ] || fail "a purge left the program"
	for file in "${kept[@]}"; do
		expect "$file" cat "$root/$file"
	done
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

echo "== The packages"
check_deb amd64
check_deb arm64
check_rpm amd64 x86_64
check_rpm arm64 aarch64
arch=$(go env GOHOSTARCH)
check_upgrade "$dist/consulhook_${version}_linux_$arch.deb"
expect "--- PASS: TestTheSystemdUnitsServeAJob" \
	go test -C "$checkout" ./cmd/consulhook -count 1 -v -run '^TestTheSystemdUnitsServeAJob$' -unpacked-package "$scratch/deb_$arch"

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

echo "PASS: consulhook $version installs from a package, from an archive, from a clone and as a library"
