#!/bin/bash
# The guest's half of the fs suite. Usage: jobs.sh FUNCTION ARGUMENT...
#
# Each job prints its microseconds, and then what the host needs to check its work. Block n of a
# data file is the number n, as 16 bytes of text, 256 times over.
# shellcheck disable=SC2016 # Perl expands these.
set -euo pipefail
export LC_ALL=C

# prepare BLOCKS
prepare() {
    # Passes more than all RAM through the page cache, so that no job is the first to touch a page,
    # in the monitor or in the server.
    dd if=hole of=/dev/null bs=1M status=none
    cp source.tar /tmp/source.tar
    perl -e 'print sprintf("%015d\n", $_) x 256 for 0 .. $ARGV[0] - 1' "$1" >/tmp/data
    for program in dd find git perl tar; do
        path=$(command -v $program)
        { echo "$path" && ldd "$path"; } | grep -o '/[^ ]*' >"/tmp/$program.files"
    done
}

drop_caches() {
    echo 3 >/proc/sys/vm/drop_caches
}

# The server is told of each inode that was dropped, and interrupts the guest when it has heard.
settle() {
    local before now=
    until [[ ${before-none} == "$now" ]]; do
        before=$now
        sleep 0.005
        now=$(grep virtio /proc/interrupts)
    done
}

# timed PROGRAM ARGUMENT...: leaves its output in /tmp/output.
timed() {
    local files began
    drop_caches
    # Only the workspace should be cold: a root on virtio-blk is cached, and one on pmem is not.
    mapfile -t files <"/tmp/$1.files"
    cat "${files[@]}" >/dev/null
    "$1" --version >/tmp/output
    settle
    began=${EPOCHREALTIME/./}
    "$@" >/tmp/output
    echo $((${EPOCHREALTIME/./} - began))
}

sequential_read() {
    timed dd if=data of=/dev/null bs=1M status=none
    cmp data /tmp/data
}

sequential_write() {
    rm -f written
    timed dd if=/tmp/data of=written bs=1M status=none
    drop_caches
    cmp written /tmp/data
}

# FILE SHIFT BLOCK...: prints how many of those blocks hold their number plus SHIFT.
READ_BLOCKS='open my $file, "<", shift or die $!;
    my ($shift, $right) = (shift, 0);
    for (@ARGV) {
        sysseek $file, 4096 * $_, 0;
        sysread $file, my $block, 4096;
        $right++ if substr($block, -16) == $_ + $shift;
    }
    print $right'

# random_read BLOCK...
random_read() {
    timed perl -e "$READ_BLOCKS" data 0 "$@"
    echo "$(</tmp/output)"
}

# random_write BLOCK...
random_write() {
    # Unlike what an earlier round wrote.
    local shift=$EPOCHSECONDS$((RANDOM % 10000))
    timed perl -e 'open my $file, "+<", shift or die $!;
        my $shift = shift;
        for (@ARGV) {
            sysseek $file, 4096 * $_, 0;
            syswrite $file, sprintf("%015d\n", $_ + $shift) x 256;
        }
        close $file or die $!' rewritten "$shift" "$@"
    drop_caches
    perl -e "$READ_BLOCKS" rewritten "$shift" "$@"
}

unpack() {
    rm -rf unpacked
    mkdir unpacked
    timed tar -xf /tmp/source.tar -C unpacked --no-same-owner --no-same-permissions
    drop_caches
    cd unpacked
    tar -tf /tmp/source.tar | grep -v '/$' | xargs cat | cmp - <(tar -xOf /tmp/source.tar)
}

status() {
    timed git -c 'safe.directory=*' -C repository status --porcelain
    echo "$(</tmp/output)"
}

walk() {
    timed find tree -type f -printf '%s\n'
    perl -ne '$bytes += $_; END { print "$. files, $bytes bytes" }' /tmp/output
}

"$@"
