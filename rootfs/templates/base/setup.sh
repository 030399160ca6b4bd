#!/bin/sh
# Follows the scripts of the node and python templates, in the root that E2B's SDKs ask for.
set -eu

python3 -B -c 'import bs4, requests, scipy.stats, seaborn, sklearn.linear_model'

# E2B's SDKs run every command in a login shell. Debian's files for one start three programs, and
# put their own PATH in place of the template's.
cat >/etc/profile <<'END'
if [ -n "${BASH-}" ] && [ -n "${PS1-}" ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
END
sed -i '/dircolors -b/d' /home/user/.bashrc
