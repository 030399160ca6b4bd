#!/bin/sh
# Compiles the modules of the root's Python, if it has one. A template's script runs this.
set -eu
command -v python3 >/dev/null || exit 0

echo 'step: compiling Python bytecode'
set --
for directory in $(python3 -c 'from sysconfig import get_path as at; print(at("stdlib"), at("purelib"))') \
    /usr/lib/python3 /usr/share/python3; do
    [ ! -d "$directory" ] || set -- "$@" "$directory"
done
# Bytecode is valid for one modification time of its source, so give the sources the one that they
# will have in the image. Unchecked hashes would save no system call, and would hide a user's edits.
find "$@" -name '*.py' -exec touch --no-create --date "@$IMAGE_TIME" {} +
# Its pool's helper processes outlive it, and while they hold /dev/null the root cannot be taken
# apart. They hold its output too, so reading that to the end waits for them.
said=$(python3 -m compileall -f -q -j 0 --invalidation-mode timestamp "$@" 2>&1) && exit
printf '%s\n' "$said" >&2
exit 1
