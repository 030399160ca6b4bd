#!/usr/bin/env bash
# Runs every linter, quickest first.
set -euo pipefail
cd "$(dirname "$0")/.."
set -x

cargo fmt --all --check
target/venv/bin/ruff check
target/venv/bin/ruff format --check
find . -path ./target -prune -o -name '*.sh' -exec shellcheck .ci/run {} +
target/venv/bin/mypy
cargo clippy --workspace --all-targets --locked -- -D warnings
