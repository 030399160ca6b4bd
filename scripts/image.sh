#!/usr/bin/env bash
# Builds the container image for nodes and gateways into the OCI layout target/image. It takes no
# daemon and no root.
set -euo pipefail
cd "$(dirname "$0")/.."
home=${KEIKI_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/keiki}
mirror=${KEIKI_DEBIAN_MIRROR:-http://deb.debian.org}
version=$(target/release/keiki --version | cut -d ' ' -f 2)
image=target/image:$version
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# keiki is static. Debian brings the authorities' certificates, and mke2fs for scratch disks.
archive="deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror"
mmdebstrap --quiet --variant=essential --include=ca-certificates,e2fsprogs \
    --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
    bookworm "$work/debian.tar" "$archive/debian bookworm main" \
    "$archive/debian-security bookworm-security main"

# A node has no compiler, so the guests' kernel comes with it.
kernel=$(grep -o 'kernel-[0-9a-f]*' "$home/templates/python.json")
install -D -t "$work/own/usr/local/bin" target/release/keiki{,-launcher}
install -D -m 644 -t "$work/own/usr/local/share/keiki/$kernel" "$home/cache/$kernel"/{vmlinux,config}
tar --create --file "$work/own.tar" --owner 0 --group 0 --mode a+rX --directory "$work/own" usr

rm -rf target/image
umoci init --layout target/image
umoci new --image "$image"
umoci raw add-layer --image "$image" "$work/debian.tar"
umoci raw add-layer --image "$image" "$work/own.tar"
umoci config --image "$image" --config.user 7483:7483 --config.entrypoint /usr/local/bin/keiki \
    --config.env PATH=/usr/local/bin:/usr/sbin:/usr/bin --config.exposedports 7483/tcp
umoci gc --layout target/image
echo "keiki: to publish it: skopeo copy oci:$image docker://REGISTRY/keiki:$version"
