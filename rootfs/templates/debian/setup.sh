#!/bin/sh
# Finishes a root of the packages that a user chose. Runs inside it, as root.
set -eu

# Some packages hold files that are not meant to compile, and bytecode is only a cache.
sh bytecode.sh || echo 'some Python modules were left without bytecode'
