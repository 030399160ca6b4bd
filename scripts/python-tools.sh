#!/usr/bin/env bash
# Keeps the pinned Python linters, and the libraries that the tests use, in target/venv.
set -euo pipefail
cd "$(dirname "$0")/.."

cmp --silent scripts/python-tools.txt target/venv/installed.txt && exit
python3 -m venv --clear target/venv
target/venv/bin/pip install --quiet --disable-pip-version-check -r scripts/python-tools.txt
cp scripts/python-tools.txt target/venv/installed.txt
