#!/usr/bin/env bash
# Sets up .venv and the lab, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! cmp -s pyproject.toml .venv/installed.toml; then
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
  cp pyproject.toml .venv/installed.toml
fi
PYTHON=$PWD/.venv/bin/python tests/lab/setup >/dev/null
exec .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
