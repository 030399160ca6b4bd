#!/usr/bin/env bash
# Keeps the pinned JavaScript linters, their types, and the service's test client in target/node-tools.
set -euo pipefail
cd "$(dirname "$0")/.."

cmp --silent scripts/node-tools.txt target/node-tools/installed.txt && exit
rm -rf target/node-tools
mkdir -p target/node-tools
# E2B's SDK loads chalk, for its colours, with `require`. Node 18, which Debian 12 and Ubuntu 24.04
# have, cannot load chalk 5 that way.
echo '{"overrides": {"chalk": "4.1.2"}}' >target/node-tools/package.json
xargs npm install --prefix target/node-tools --loglevel error --ignore-scripts --no-audit --no-fund \
    <scripts/node-tools.txt
cp scripts/node-tools.txt target/node-tools/installed.txt
