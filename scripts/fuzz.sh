#!/usr/bin/env bash
# Builds the fuzzer and runs its targets, one after the other. See docs/fuzzing.md.
#
# Usage: fuzz.sh [TARGET [FILE or libFuzzer option]...]
set -euo pipefail
cd "$(dirname "$0")/.."
built=${CARGO_TARGET_DIR:-target}
fuzzer=$built/x86_64-unknown-linux-gnu/fuzz/examples/fuzz

# These replace the flags in .cargo/config.toml: libFuzzer cannot be linked statically.
coverage=(level=4 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="-Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --locked --profile fuzz --package keiki-fuzz --example fuzz --features libfuzzer

# Files in memory are quicker, and a fuzzer that aborts cannot remove its own.
TMPDIR=$(mktemp --directory --tmpdir=/dev/shm keiki-fuzz.XXXXXX)
export TMPDIR
trap 'chmod -R u+rwX "$TMPDIR"; rm -rf "$TMPDIR"' EXIT

fuzz() {
    local target=$1 kept=$built/fuzzing/$1 inputs=()
    shift
    mkdir -p "$kept/corpus"
    [[ -f ${1-} ]] || inputs=("$kept/corpus")
    echo "keiki: fuzzing $target"
    FUZZ_TARGET=$target FUZZ_CORPUS=$kept/corpus "$fuzzer" \
        -max_total_time="${FUZZ_SECONDS:-600}" -timeout=10 -rss_limit_mb=1024 -max_len=16384 \
        -len_control=10 -print_final_stats=1 -print_funcs=0 -artifact_prefix="$kept/" \
        "$@" "${inputs[@]}"
}

if (($# > 0)); then
    fuzz "$@"
else
    targets=$(FUZZ_TARGET='' "$fuzzer")
    for target in $targets; do
        fuzz "$target"
    done
fi
