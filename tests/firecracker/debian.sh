#!/bin/sh
# Makes vmlinuz, initrd.img and root.ext4 in the directory $1, from Debian's own packages and with
# the initramfs that installing its cloud kernel generates. The current directory has sources.list
# and apt.conf, and takes the scratch files.
set -eu
output=$1
suite=$2
PATH=$PATH:/usr/sbin

set --
[ "$(id -u)" != 0 ] || set -- --skip=chroot/mount
mkdir root
mmdebstrap --variant=essential --architectures=amd64 --format=tar "$@" \
    --include=busybox,linux-image-cloud-amd64,mount,zstd \
    --aptopt="$(cat apt.conf)" "$suite" root.tar - <sources.list
tar --extract --file root.tar --directory root --exclude './dev/*'
cp root/boot/vmlinuz-* "$output/vmlinuz"
cp root/boot/initrd.img-* "$output/initrd.img"
rm -r root/boot root/usr/share
# Only root can read /etc/gshadow as it comes.
chmod -R u+rX root
mke2fs -q -t ext4 -d root "$output/root.ext4" 256M
