#!/usr/bin/env bash
# Runs every test: the interpreter drivers', then the native and end-to-end ones.
set -euo pipefail
cd "$(dirname "$0")/.."
set -x

(cd guest-init/drivers && ../../target/venv/bin/python -B -m unittest discover)
cargo test --workspace --locked --no-fail-fast
