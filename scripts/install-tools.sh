#!/usr/bin/env bash
# Puts the named programs in .tools/bin, without touching the system.
# usage: install-tools.sh consul|nomad|apidiff|golangci-lint|goreleaser|tofu ...
set -euo pipefail

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
bin=$tools/bin
mkdir -p "$bin"

have() { command -v "$1" >/dev/null; }

# at_least PROGRAM MINIMUM: whether the version that PROGRAM prints is new enough.
at_least() {
	local version
	version=$(CHECKPOINT_DISABLE=1 "$1" version 2>/dev/null | grep -m1 -oE '[0-9]+\.[0-9]+\.[0-9]+' | head -1) || return 1
	[ "$(printf '%s\n' "$2" "$version" | sort -V | head -1)" = "$2" ]
}

# adopt NAME MINIMUM [CHOSEN]: use the program that the user chose or already has.
adopt() {
	local name=$1 minimum=$2 chosen=${3:-} found
	if [ -n "$chosen" ] && ! at_least "$chosen" "$minimum"; then
		echo "install-tools: $chosen is not $name $minimum or later" >&2
		exit 1
	fi
	for found in "$chosen" "$bin/$name" "$name"; do
		found=$(command -v "$found") || continue
		at_least "$found" "$minimum" || continue
		[ "$found" -ef "$bin/$name" ] || ln -sf "$(realpath "$found")" "$bin/$name"
		return 0
	done
	return 1
}

from_conda_forge() {
	local name=$1 package=$2
	have micromamba || return 1
	echo "Installing $package from conda-forge" >&2
	micromamba create --quiet --yes --prefix "$tools/$name" --channel conda-forge "$package" >&2 &&
		ln -sf "$tools/$name/bin/$name" "$bin/$name"
}

# Debian 11 has the only packaged Consul with the jwt auth method.
consul_from_debian() (
	keyring=/usr/share/keyrings/debian-archive-keyring.gpg
	have apt-get && [ -f "$keyring" ] || exit 1
	# shellcheck disable=SC2016 # apt expands $(REPO_URI)
	mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 -E '/debian/?$') || exit 1
	echo "Installing Consul from Debian 11" >&2
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	cd "$scratch" && mkdir -p parts lists/partial cache || exit 1
	echo "deb [signed-by=$keyring] $mirror bullseye main" >sources.list
	apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)"
		-o "Dir::Etc::SourceList=$scratch/sources.list" -o "Dir::Etc::SourceParts=$scratch/parts"
		-o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache")
	"${apt[@]}" update && "${apt[@]}" download consul && dpkg-deb -x consul_*.deb unpacked &&
		rm -f "$bin/consul" && install unpacked/usr/bin/consul "$bin/consul"
)

# HashiCorp's signed releases. CI does not cover this route.
from_hashicorp() {
	echo "Installing $1 $2 from HashiCorp's releases" >&2
	rm -f "$bin/$1"
	go run github.com/hashicorp/hc-install/cmd/hc-install@v0.10.0 install -version "$2" -path "$bin" "$1"
}

# development_tool NAME PACKAGE MODULE. CI does not cover the build from source.
development_tool() {
	[ -x "$bin/$1" ] || from_conda_forge "$1" "$2" || GOBIN=$bin go install "$3"
}

give_up() {
	echo "install-tools: cannot install $1: put it on PATH, or install micromamba" >&2
	exit 1
}

for name in "$@"; do
	case $name in
	consul) adopt consul 1.8.0 "${CONSUL_BIN:-}" || consul_from_debian || from_hashicorp consul 1.22.0 ;;
	nomad) adopt nomad 1.7.7 "${NOMAD_BIN:-}" || from_conda_forge nomad nomad=1.11.3 || from_hashicorp nomad 1.11.3 ;;
	apidiff) [ -x "$bin/apidiff" ] || GOBIN=$bin go install golang.org/x/exp/cmd/apidiff@v0.0.0-20261211212107-2c960c75c82f ;;
	golangci-lint) development_tool "$name" golangci-lint=2.12 github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2 ;;
	goreleaser) development_tool "$name" goreleaser=2.11 github.com/goreleaser/goreleaser/v2@v2.11.2 ;;
	tofu) adopt tofu 1.6.0 || from_conda_forge tofu opentofu || give_up tofu ;;
	*)
		echo "install-tools: unknown program $name" >&2
		exit 2
		;;
	esac
done
