#!/usr/bin/env bash
# Keeps the pinned file system test suites in target/conformance. They are static, to run in any guest.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/target/conformance

cmp --silent scripts/conformance-tools.txt "$root/installed.txt" && exit
rm -rf "$root"
mkdir -p "$root/build"
# pjdfstest links libacl but calls it only on other systems, and few distributions have a static one.
echo '!<arch>' >"$root/build/libacl.a"
CARGO_ENCODED_RUSTFLAGS=$(printf '%s\x1f' -Ctarget-feature=+crt-static -Cstrip=symbols)-L$root/build \
    PATH=$PATH:$root/bin xargs --arg-file scripts/conformance-tools.txt \
    cargo install --quiet --locked --root "$root" --target-dir "$root/build" --target x86_64-unknown-linux-gnu
rm -r "$root/build"
cp scripts/conformance-tools.txt "$root/installed.txt"
