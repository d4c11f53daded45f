#!/usr/bin/env bash
# Usage: tests/run.sh [--quick] [arguments for pytest]
# Sets up .venv and the lab, then runs the tests.
# --quick needs only Python: it skips the tests that need the lab, and tries fewer random cases.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # or each of hundreds of starts compiles llamafit again

extra=dev
for word in "$@"; do [[ $word != --quick ]] || extra="test"; done

scripts=.venv/bin default_python=python3
case $(uname -s) in MINGW* | MSYS*) scripts=.venv/Scripts default_python=python ;; esac

is_installed() { cmp -s pyproject.toml ".venv/installed-$1.toml"; }
if ! is_installed dev && ! is_installed $extra; then
  "${PYTHON:-$default_python}" -m venv .venv
  $scripts/python -m pip install --quiet --disable-pip-version-check --no-compile \
    --editable ".[$extra]"
  cp pyproject.toml .venv/installed-$extra.toml
fi
[[ $extra == test ]] || PYTHON=$PWD/$scripts/python tests/lab/setup >/dev/null
exec $scripts/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
