#!/usr/bin/env bash
# Checks that this machine can build keiki. On Debian and Ubuntu it installs the packages that are
# missing, and elsewhere it names them.
#
# Usage: prepare-host.sh build|test|hosts
set -euo pipefail
cd "$(dirname "$0")/.."
purpose=$1

fail() {
    echo "keiki: $*" >&2
    exit 1
}

check_system() {
    [[ $(uname -s) == Linux ]] || fail "keiki runs on Linux, and this is $(uname -s)"
    [[ $(uname -m) == x86_64 ]] || fail "keiki runs on x86-64, and this machine is $(uname -m)"
}

# Said now, and not after minutes of compiling.
check_kvm() {
    [[ -c /dev/kvm && ! -w /dev/kvm && ${KEIKI_HOST-} != emulated ]] || return 0
    grep -qwE 'vmx|svm' /proc/cpuinfo || return 0
    fail "you have no permission to open /dev/kvm: run 'sudo usermod -aG $(stat -c %G /dev/kvm) \$USER' and log in again, or set KEIKI_HOST=emulated"
}

check_rust() {
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    found=$(cargo --version 2>/dev/null | cut -d ' ' -f 2) ||
        fail "keiki needs Rust $wanted or later: install it from https://rustup.rs"
    printf '%s\n' "$wanted" "$found" | sort --version-sort --check=silent ||
        fail "keiki needs Rust $wanted or later, and this is $found: run 'rustup update', or see https://rustup.rs"
}

add_rust_linters() {
    cargo clippy --version &>/dev/null && cargo fmt --version &>/dev/null && return
    rustup component add clippy rustfmt || fail "the tests need clippy and rustfmt"
}

# check_space DIRECTORY GIB: a first build needs that much. Once DIRECTORY has been built into,
# a nearly full disk is left for the build itself to report.
check_space() {
    local directory=$1 existing=$1 wanted=$2 free
    [[ -z $(ls -A "$directory" 2>/dev/null) ]] || return 0
    until [[ -d $existing ]]; do existing=$(dirname "$existing"); done
    free=$(($(df --output=avail -k "$existing" | tail -n 1) / 1024 / 1024))
    ((free >= wanted)) || fail "$directory needs $wanted GiB of free space, and has $free"
}

# is_present EVIDENCE: a program, a file's path, a <header>, a static library or a Python module.
is_present() {
    case $1 in
        /*) [[ -e $1 ]] ;;
        virtiofsd) [[ -e /usr/libexec/$1 || -e /usr/lib/$1 || -e /usr/lib/qemu/$1 ]] ;;
        \<*) gcc -E -x c - <<<"#include $1" &>/dev/null ;;
        *.a) [[ -e $(gcc -print-file-name="$1" 2>/dev/null) ]] ;;
        *.py) python3 -c "import ${1%.py}" &>/dev/null ;;
        *) command -v "$1" >/dev/null ;;
    esac
}

# missing_packages COLUMN: the names, in that column of packages.txt, of what this machine lacks.
missing_packages() {
    local row
    while read -r -a row; do
        is_present "${row[1]}" || echo "${row[$1]}"
    done < <(grep -E "^(build|$purpose) " scripts/packages.txt) | sort -u | paste -s -d ' '
}

install_with_apt() {
    local as_root=()
    echo "keiki: installing missing packages: $*"
    if ((EUID != 0)); then
        is_present sudo || fail "there is no sudo here; as root, run: apt-get install $*"
        echo "keiki: this runs 'sudo apt-get update' and 'sudo apt-get install'"
        as_root=(sudo)
    fi
    # One broken third-party source should not stop packages that come from the others.
    "${as_root[@]}" apt-get update || true
    # Before Debian 13 and Ubuntu 24.04, virtiofsd is a part of QEMU.
    apt-cache show virtiofsd 2>/dev/null | grep '^Package:' >/dev/null ||
        set -- "${@/#virtiofsd/qemu-system-common}"
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends "$@"
    # That package starts a registry on port 5000, now and at each boot. The tests start their own.
    if [[ " $* " == *" docker-registry "* ]]; then
        "${as_root[@]}" invoke-rc.d docker-registry stop || true
        "${as_root[@]}" update-rc.d docker-registry disable
    fi
}

install_packages() {
    local missing
    read -r -a missing <<<"$(missing_packages 2)"
    ((${#missing[@]} > 0)) || return 0
    if [[ -e /etc/debian_version ]]; then
        install_with_apt "${missing[@]}"
    else
        fail "install these packages, then run make again:
  Fedora:      $(missing_packages 3)
  Arch or AUR: $(missing_packages 4)
  Debian:      ${missing[*]}"
    fi
}

check_system
check_kvm
check_rust
check_space "${CARGO_TARGET_DIR:-target}" "$([[ $purpose == build ]] && echo 2 || echo 6)"
check_space "${KEIKI_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/keiki}/cache" 4
install_packages
[[ $purpose != test ]] || add_rust_linters
