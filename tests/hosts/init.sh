#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of a test host: makes the disc the root, and runs the checks there.
set -eu
/bin/busybox --install -s /bin
mkdir -p /dev /disc /proc
mount -t devtmpfs dev /dev
mount -t proc proc /proc
# The pause lets the serial port drain.
trap 'echo "the checks ended with status $?"; sleep 1; poweroff -f' EXIT

for module in /*.ko; do
    case $module in
        *-kvm_*) insmod "$module" "$KVM_OPTIONS" ;;
        *) insmod "$module" ;;
    esac
done
until [ -e /dev/sr0 ]; do sleep 0.1; done
mount -t iso9660 -o ro /dev/sr0 /disc
cd /disc
mount -t devtmpfs dev dev
mount -t proc proc proc
mount -t sysfs sys sys
mount -t cgroup2 cgroup sys/fs/cgroup
echo +cpu +memory +pids >sys/fs/cgroup/cgroup.subtree_control
mount -t tmpfs tmp tmp
# A home that can be written to, with links that lead to the disc's files from either root.
ln -s /disc/home /home
cp -Rs /home/. tmp/home

# A bare chroot would forbid user namespaces.
mount -o move . /
echo "the checks begin"
KEIKI_HOME=/tmp/home chroot . /checks --color never
