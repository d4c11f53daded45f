#!/usr/bin/env bash
# Usage: examples/quickstart.sh [MODEL] [flags for llamafit serve]
# Installs llamafit, and llama.cpp and a small model if they are lacking, then serves.
# All of it goes into .quickstart/ in the checkout, or into $QUICKSTART_DIR.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
home=${QUICKSTART_DIR:-$root/.quickstart}
python=$home/venv/bin/python

say() { echo "quickstart: $*" >&2; }
add() { "$python" -m pip install --quiet --disable-pip-version-check "$@" >&2; }

has_server=${LLAMAFIT_SERVER:-$(command -v llama-server || true)}
has_model=${LLAMA_ARG_MODEL:-${LLAMA_ARG_HF_REPO:-${LLAMA_ARG_MODEL_URL:-}}}
[[ ${1:--} == -* ]] || has_model=yes
for word in "$@"; do
  case ${word%%=*} in
    --server) has_server=yes ;;
    -m | --model | -hf | -hfr | --hf-repo | -mu | --model-url) has_model=yes ;;
  esac
done

if ! cmp -s "$root/pyproject.toml" "$home/installed.toml"; then
  say "installing llamafit into $home"
  "${PYTHON:-python3}" -m venv "$home/venv"
  add --editable "$root"
  cp "$root/pyproject.toml" "$home/installed.toml"
fi

if [[ -z $has_server ]]; then
  if [[ ! -f $home/llama.cpp/.complete ]]; then
    say "no llama-server on PATH: installing conda-forge's llama.cpp"
    add py-rattler
    "$python" "$root/examples/get_llama_cpp.py" "$home/llama.cpp" >&2
  fi
  export LLAMAFIT_SERVER=$home/llama.cpp/bin/llama-server
fi

if [[ -z $has_model ]]; then
  model=$home/smollm2-135m-instruct.gguf
  if [[ ! -f $model ]]; then
    say "no model given: getting SmolLM2-135M-Instruct (270 MB)"
    add gguf numpy
    "$python" "$root/examples/get_smollm2.py" "$model" >&2
  fi
  set -- "$model" "$@"
fi

exec "$home/venv/bin/llamafit" serve "$@"
