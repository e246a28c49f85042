#!/usr/bin/env bash
# Runs every job in examples/ as a smoke test.
# usage: smoke-examples.sh CONSULHOOK
set -euo pipefail

consulhook=${1:?usage: smoke-examples.sh CONSULHOOK}
examples=$(dirname "$0")/../examples

count=0
while IFS= read -r -d '' job; do
	echo "== ${job#"$examples"/}"
	"$consulhook" smoke "$job"
	count=$((count + 1))
done < <(find "$examples" -name '*.nomad.hcl' -print0 | sort -z)

if [ "$count" -eq 0 ]; then
	echo "smoke-examples: no job in $examples" >&2
	exit 1
fi
