#!/usr/bin/env bash
# Makes a tarball and a .deb in target/dist. Neither needs a compiler or a network to run a job.
set -euo pipefail
cd "$(dirname "$0")/.."
umask 022
home=${KEIKI_HOME:-${XDG_DATA_HOME:-$HOME/.local/share}/keiki}
keiki=target/release/keiki
version=$($keiki --version | cut -d ' ' -f 2)
name=keiki-$version-x86_64
rm -rf target/dist
mkdir target/dist
work=$(mktemp -d "$PWD/target/dist/work.XXXXXX")
trap 'rm -rf "$work"' EXIT
tree=$work/$name
share=$tree/share

# A new home holds nothing else, and gets today's packages. Only the guests' kernel is reused.
add_kernels_and_template() {
    local cache=$work/home/cache kernel
    kernel=$(grep -o 'kernel-[0-9a-f]*' "$home/templates/python.json")
    mkdir -p "$cache" "$share/keiki/images"
    cp -r "$home/cache/$kernel" "$cache"
    KEIKI_HOME=$work/home $keiki template build --host emulated python
    mv "$cache"/{kernel,emulator}-*/ "$share/keiki"
    mv "$cache"/images/{layers,memos} "$share/keiki/images"
}

add_manuals() {
    mkdir -p "$share"/{man/man1,bash-completion/completions,zsh/site-functions,fish/vendor_completions.d}
    $keiki man-pages "$share/man/man1"
    gzip --best --no-name "$share"/man/man1/*
    $keiki completions bash >"$share/bash-completion/completions/keiki"
    $keiki completions zsh >"$share/zsh/site-functions/_keiki"
    $keiki completions fish >"$share/fish/vendor_completions.d/keiki.fish"
    install -D -m 644 -t "$share/doc/keiki" README.md SECURITY.md LICENSE deploy/apparmor/*
    cp -r docs examples "$share/doc/keiki"
}

add_sources() {
    local release package
    release=$(sed -n 's|^# Linux/x86 \(.*\) Kernel Configuration$|\1|p' "$share"/keiki/kernel-*/config)
    package=$(cat "$share"/keiki/emulator-*/package)
    cp -r kernel-config/patches "$share/doc/keiki/kernel-patches"
    sed -e "s|@RELEASE@|$release|g" -e "s|@PACKAGE@|${package% *}|g" -e "s|@VERSION@|${package#* }|g" \
        deploy/debian/copyright >"$share/doc/keiki/copyright"
}

make_deb() {
    local root=$work/deb
    mkdir -p "$root/DEBIAN"
    mv "$tree" "$root/usr"
    mv "$root"/usr/share/zsh/{site-functions,vendor-completions}
    sed -i 's|/usr/local/bin/|/usr/bin/|' \
        "$root"/usr/{lib/systemd/system/keiki.service,share/doc/keiki/keiki-launcher}
    sed -e "s|@VERSION@|$version|" -e "s|@KIB@|$(du -sk --apparent-size "$root" | cut -f 1)|" \
        deploy/debian/control >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zzstd -z9 --build "$root" target/dist >/dev/null
}

install -D -t "$tree/bin" target/release/keiki{,-launcher,-vmm,-jailer}
install -D -m 644 -t "$tree/lib/systemd/system" deploy/systemd/keiki.service
install -D -m 644 deploy/systemd/sysusers.conf "$tree/lib/sysusers.d/keiki.conf"
add_kernels_and_template
add_manuals
add_sources
chmod -R u+w,go=rX "$tree"
tar --create --gzip --file "target/dist/$name.tar.gz" --owner 0 --group 0 --directory "$work" "$name"
make_deb
ls -1sh target/dist/keiki*
