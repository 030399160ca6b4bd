#!/bin/sh
# Makes a Debian root into the node template. Runs inside it, as root, with no need of a network.
set -eu

# `npm install --global` then needs no sudo, and its programs are on the PATH.
setpriv --reuid user --regid user --init-groups env HOME=/home/user sh -eu <<'END'
cd
mkdir -p .local/bin .local/lib/node_modules
printf 'prefix=/home/user/.local\nupdate-notifier=false\n' >.npmrc
npm root --global | grep -Fx /home/user/.local/lib/node_modules
rm -rf .npm
END

# npm builds native modules with Python.
sh bytecode.sh
