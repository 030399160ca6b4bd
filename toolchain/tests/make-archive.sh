#!/bin/sh
# Writes a signed Debian archive to the current directory. Its metapackage `image` depends on
# image-1 in the release, and on image-2 in the security updates.
set -eu
umask 022

export GNUPGHOME="$PWD/gnupg"
mkdir -m 700 "$GNUPGHOME"
trap 'gpgconf --kill gpg-agent' EXIT
gpg --batch --passphrase '' --quick-generate-key test ed25519 sign never
gpg --export >keyring.gpg

sum() { sha256sum "$1" | cut -d ' ' -f 1; }

# package NAME VERSION DEPENDS DESCRIPTION: builds it and prints its paragraph of the index.
package() {
    mkdir -p "$1/DEBIAN"
    echo "$1" >"$1/content"
    printf 'Package: %s\nVersion: %s\nDepends: %s\nDescription: %s\n' "$@" >"$1/DEBIAN/control"
    printf 'Architecture: amd64\nMaintainer: keiki\n' >>"$1/DEBIAN/control"
    dpkg-deb --build -Znone "$1" "$1.deb" >&2
    cat "$1/DEBIAN/control"
    printf 'Filename: %s\nSize: %s\nSHA256: %s\n\n' "$1.deb" "$(wc -c <"$1.deb")" "$(sum "$1.deb")"
}

# release DIRECTORY SUITE NUMBER
release() (
    index=main/binary-amd64/Packages
    mkdir -p "$1/dists/$2/${index%/*}"
    cd "$1"
    {
        package image "1:$3~u1" "image-$3 (= 1:$3~u1)" 'A kernel (meta-package)'
        package "image-$3" "1:$3~u1" kmod 'A kernel'
    } >"dists/$2/$index"
    cd "dists/$2"
    gpg --batch --clearsign >InRelease <<END
Origin: keiki
Codename: $2
Date: Wed, 01 Jan 2025 00:00:00 UTC
SHA256:
 $(sum $index) $(wc -c <$index) $index
END
)

release debian test 1
release debian-security test-security 2
