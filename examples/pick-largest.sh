#!/usr/bin/env bash
# Usage: pick-largest.sh FILE... [-- flags for llamafit explain]
# Prints the largest of the files that fits, or exits with status 3. For example:
#   llamafit serve "$(pick-largest.sh ~/models/qwen3-*.gguf -- -c 32k --gpu-only)" -c 32k
set -euo pipefail
files=()
while (($#)) && [[ $1 != -- ]]; do files+=("$1") && shift; done
(($# == 0)) || shift

best='' best_bytes=0
for file in ${files[@]+"${files[@]}"}; do
  status=0
  plan=$(llamafit explain -m "$file" --json "$@") || status=$?
  ((status == 0 || status == 3)) || exit $status
  # The plan's figure counts every shard, which the size of one file would not.
  bytes=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["model"]["bytes"])' <<<"$plan")
  if ((status == 0 && bytes > best_bytes)); then best=$file best_bytes=$bytes; fi
done

[[ -n $best ]] || { echo "pick-largest: none of the files fits" >&2 && exit 3; }
printf '%s\n' "$best"
