#!/bin/sh
# Reads a recipe as a tar archive on standard input, and writes its root as one to standard output.
# Lines of the log that begin with "step: " are shown as progress.
#
# Usage: assemble.sh here|in-memory SUITE
#
#   here       For root. Works in the current directory, and mounts nothing, so that there is
#              nothing to unmount if it is killed.
#   in-memory  For root of a new user and mount namespace. Its files belong to ids that the real
#              user could not clean up after, so they go on a tmpfs that ends with the namespace.
set -eu
place=$1
suite=$2

# The modification time of every file in the image: 2025-01-01, since zip cannot store 1970.
image_time=1735689600

exec 3>&1 >&2
umask 022
if [ "$place" = in-memory ]; then
    mount -t tmpfs -o mode=755 keiki /tmp
    cd /tmp
    set --
else
    set -- --skip=chroot/mount
fi
export TMPDIR="$PWD"
mkdir recipe
tar --extract --no-same-owner --directory recipe
chmod -R a+rX recipe

echo 'step: installing Debian packages'
mmdebstrap --verbose --mode=root --variant=apt --architectures=amd64 "$@" \
    --include="$(sed '/^#/d' recipe/packages.txt | paste -s -d ,)" \
    --aptopt=recipe/apt.conf --dpkgopt=recipe/dpkg.cfg \
    "$suite" root - <recipe/sources.list

# Nothing of the host's environment reaches the scripts, and so none of it reaches the image.
inside() {
    env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin LANG=C.UTF-8 IMAGE_TIME="$image_time" \
        SUITE="$suite" chroot root sh -c "cd /recipe && exec sh $1"
}
mv recipe root/recipe
# Semaphores live here.
install -d -m 1777 root/dev/shm
# Only the real root may make device files, so the other borrows one.
if [ ! -c root/dev/null ]; then
    touch root/dev/null
    mount --bind /dev/null root/dev/null
    borrowed=root/dev/null
fi
inside base.sh
inside setup.sh
[ -z "${borrowed-}" ] || umount "$borrowed"

echo 'step: writing the root image'
rm -r root/recipe
for directory in dev proc run sys tmp var/tmp; do
    find "root/$directory" -xdev -mindepth 1 -delete
done
chmod 755 root root/run
chmod 1777 root/tmp root/var/tmp
# /var/lock is a link to this.
install -d -m 1777 root/run/lock
# The host's labels mean nothing to a guest.
tar --create --directory root --format=pax --pax-option=delete=atime,delete=ctime --sort=name \
    --numeric-owner --mtime="@$image_time" --xattrs --xattrs-include='*' \
    --xattrs-exclude=security.selinux --file - . >&3
