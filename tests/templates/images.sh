#!/bin/sh
# Makes the tests' images in the directory $1, with umoci: an OCI layout, and a root tarball.
# The current directory has Debian's static BusyBox unpacked in `busybox`, and takes the scratch files.
set -eu
out=$1

# It says how it was started. Being linked to musl's loader, it needs that at its usual path.
cat >probe.c <<'END'
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(int count, char **words) {
    printf("%d:%d %s %s", getuid(), getgid(), getcwd(0, 0), getenv("PATH"));
    while (--count) printf(" %s", *++words);
    return puts("") < 0;
}
END
mkdir -p musl/opt/bin musl/lib shell/bin shell/etc shell/old/opaque shell/old/renamed
musl-gcc probe.c -o musl/opt/bin/probe
# Where init mounts, one directory is a dangling link, one a file, and the others are missing.
ln -s var/run musl/run
touch musl/sys
cp -L /lib/ld-musl-x86_64.so.1 musl/lib/

cp "$(find busybox -type f -path '*/bin/busybox')" shell/bin/busybox
for name in $(shell/bin/busybox --list | grep -vx busybox); do ln -s busybox "shell/bin/$name"; done
printf 'root:x:0:0::/root:/bin/sh\napp:x:70000:70001::/app:/bin/sh\n' >shell/etc/passwd
printf 'root:x:0:\napp:x:70001:\n' >shell/etc/group
for name in deleted opaque/stale renamed/inner; do echo base >"shell/old/$name"; done
mkfifo shell/added-fifo
tar --create --gzip --owner=0 --group=0 --file "$out/shell.tar.gz" --directory shell .

umoci init --layout "$out/layout"
for name in musl shell; do
    umoci new --image "$out/layout:$name"
    tar --create --owner=0 --group=0 --file "$name.tar" --directory "$name" .
    umoci raw add-layer --image "$out/layout:$name" "$name.tar"
done
umoci config --image "$out/layout:musl" --config.user 1234:5678 --config.env PATH=/opt/bin \
    --config.workingdir /srv/not-made-yet --config.entrypoint probe --config.cmd default
