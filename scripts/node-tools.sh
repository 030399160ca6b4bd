#!/usr/bin/env bash
# Keeps the pinned JavaScript linters, their types, and the service's test client in target/node-tools.
set -euo pipefail
cd "$(dirname "$0")/.."

cmp --silent scripts/node-tools.txt target/node-tools/installed.txt && exit
rm -rf target/node-tools
mkdir -p target/node-tools
xargs npm install --prefix target/node-tools --loglevel error --ignore-scripts --no-audit --no-fund \
    <scripts/node-tools.txt
cp scripts/node-tools.txt target/node-tools/installed.txt
