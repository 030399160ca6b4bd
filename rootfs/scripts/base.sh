#!/bin/sh
# What every Debian root has. Runs inside it, before the template's own script.
set -eu

# mmdebstrap copied these from the host, or wrote them for the host's network.
echo keiki >/etc/hostname
printf '127.0.0.1\tlocalhost keiki\n::1\tlocalhost ip6-localhost ip6-loopback\n' >/etc/hosts
rm -f /etc/resolv.conf /etc/apt/apt.conf.d/99mmdebstrap
touch /etc/resolv.conf
cat >/etc/apt/sources.list <<END
deb http://deb.debian.org/debian $SUITE main
deb http://deb.debian.org/debian-security $SUITE-security main
END
find /var/log -type f -delete
rm -f /var/cache/debconf/*-old /var/lib/dpkg/*-old

useradd --uid 1000 --user-group --create-home --shell /bin/bash --no-log-init user
cat >/etc/sudoers.d/user <<'END'
Defaults !fqdn
user ALL=(ALL:ALL) NOPASSWD: ALL
END
chmod 440 /etc/sudoers.d/user

echo LANG=C.UTF-8 >/etc/default/locale
mkdir /workspace
# The workspace's files belong to whoever owns them on the host.
printf '[safe]\n\tdirectory = *\n' >>/etc/gitconfig

# These terminals call themselves by other names than ncurses has for them.
for terminal in k/kitty g/ghostty; do
    if [ -e "/usr/share/terminfo/$terminal" ]; then
        mkdir -p /etc/terminfo/x
        ln -s "/usr/share/terminfo/$terminal" "/etc/terminfo/x/xterm-${terminal#*/}"
    fi
done
