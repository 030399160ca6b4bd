#!/bin/sh
# Makes a Debian root into the browser template. Runs inside it, as root, with no need of a network.
set -eu

cat >/etc/chromium.d/keiki <<'END'
# The machine is the sandbox, and it has no GPU and no keyring.
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox --disable-gpu --no-first-run --password-store=basic"
END

# A cache of fonts is valid for one modification time of their directory.
find /usr/share/fonts /usr/local/share/fonts -type d -exec touch --date "@$IMAGE_TIME" {} +
fc-cache --really-force --system-only

sh bytecode.sh
