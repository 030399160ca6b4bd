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
scripts/node-tools.sh
(cd guest-init/drivers && ../../target/node-tools/node_modules/.bin/biome ci --error-on-warnings)
target/node-tools/node_modules/.bin/tsc --project guest-init/drivers
# Nothing is linked, so libFuzzer itself need not be built.
CUSTOM_LIBFUZZER_PATH=/dev/null/libfuzzer.a \
    cargo clippy --workspace --all-targets --features keiki-fuzz/libfuzzer --locked -- -D warnings
