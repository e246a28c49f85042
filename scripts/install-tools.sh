#!/usr/bin/env bash
# Puts the named programs in .tools/bin, without touching the system.
# usage: install-tools.sh consul|nomad|golangci-lint|goreleaser|go-licenses|promtool|rpm|tofu ...
set -euo pipefail

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
bin=$tools/bin
mkdir -p "$bin"

have() { command -v "$1" >/dev/null; }

# at_least PROGRAM MINIMUM: whether the version that PROGRAM prints is new enough.
at_least() {
	[[ $(CHECKPOINT_DISABLE=1 "$1" version 2>/dev/null) =~ [0-9]+\.[0-9]+\.[0-9]+ ]] &&
		printf '%s\n' "$2" "${BASH_REMATCH[0]}" | sort -VC
}

is_enterprise() { [[ $(CHECKPOINT_DISABLE=1 "$1" version 2>/dev/null) =~ [0-9]\+(ent|pro|prem) ]]; }

# adopt NAME MINIMUM [CHOSEN]: use the program that the user chose or already has.
# A chosen one is not linked, because the choice holds for one run only.
adopt() {
	local name=$1 minimum=$2 chosen=${3:-} found
	if [ -n "$chosen" ]; then
		at_least "$chosen" "$minimum" && return
		echo "install-tools: $chosen is not $name $minimum or later" >&2
		exit 1
	fi
	while IFS= read -r found; do
		at_least "$found" "$minimum" || continue
		if is_enterprise "$found"; then
			echo "install-tools: not using $found, because it is an Enterprise build and needs a licence" >&2
			continue
		fi
		[ "$found" -ef "$bin/$name" ] || ln -sf "$(realpath "$found")" "$bin/$name"
		return 0
	done < <(type -ap "$bin/$name" "$name")
	return 1
}

from_conda_forge() {
	local name=$1 package=$2
	have micromamba || return 1
	echo "Installing $package from conda-forge" >&2
	micromamba create --quiet --yes --prefix "$tools/$name" --channel conda-forge "$package" >&2 &&
		ln -sf "$tools/$name/bin/$name" "$bin/$name"
}

# from_debian NAME PACKAGE RELEASE: takes one program out of a package, without installing that.
from_debian() (
	name=$1 package=$2 release=$3
	keyring=/usr/share/keyrings/debian-archive-keyring.gpg
	have apt-get && [ -f "$keyring" ] || exit 1
	# shellcheck disable=SC2016 # apt expands $(REPO_URI)
	mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -E '/debian/?$' | sed -n 1p) || exit 1
	echo "Installing $name from Debian $release" >&2
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	cd "$scratch" && mkdir -p parts lists/partial cache || exit 1
	echo "deb [signed-by=$keyring] $mirror $release main" >sources.list
	apt=(apt-get -qq -o "APT::Sandbox::User=$(id -un)"
		-o "Dir::Etc::SourceList=$scratch/sources.list" -o "Dir::Etc::SourceParts=$scratch/parts"
		-o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch/cache")
	"${apt[@]}" update && "${apt[@]}" download "$package" && dpkg-deb -x "$package"_*.deb unpacked &&
		rm -f "$bin/$name" && install "unpacked/usr/bin/$name" "$bin/$name"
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
	echo "install-tools: cannot install $1: put it on PATH${2:+, or install $2}" >&2
	exit 1
}

for name in "$@"; do
	case $name in
	# Debian 11 has the only packaged Consul with the jwt auth method.
	consul) adopt consul 1.8.0 "${CONSUL_BIN:-}" || from_debian consul consul bullseye || from_hashicorp consul 1.22.0 ;;
	nomad) adopt nomad 1.7.7 "${NOMAD_BIN:-}" || from_conda_forge nomad nomad=1.11.3 || from_hashicorp nomad 1.11.3 ;;
	golangci-lint) development_tool "$name" golangci-lint=2.12 github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2 ;;
	goreleaser) development_tool "$name" goreleaser=2.11 github.com/goreleaser/goreleaser/v2@v2.11.2 ;;
	go-licenses) development_tool "$name" go-licenses=2 github.com/google/go-licenses/v2@v2.0.1 ;;
	# conda-forge's prometheus package has no promtool.
	promtool) [ -x "$bin/promtool" ] || have promtool || from_debian promtool prometheus bookworm || give_up promtool ;;
	rpm) [ -x "$bin/rpm" ] || have rpm || from_conda_forge rpm rpm-tools || give_up rpm micromamba ;;
	tofu) adopt tofu 1.6.0 || from_conda_forge tofu opentofu || give_up tofu micromamba ;;
	*)
		echo "install-tools: unknown program $name" >&2
		exit 2
		;;
	esac
done
