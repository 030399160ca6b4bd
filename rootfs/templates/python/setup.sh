#!/bin/sh
# Makes a Debian root into the python template. Runs inside it, as root, with no need of a network.
set -eu

packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

as_user() {
    setpriv --reuid user --regid user --init-groups env HOME=/home/user "$@"
}

echo 'step: installing Python packages'
# The whole machine is thrown away, so there is no system Python to protect from pip. The setting
# outlives an upgrade of Python, which would bring back a deleted EXTERNALLY-MANAGED.
cat >/etc/pip.conf <<'END'
[global]
break-system-packages = true
disable-pip-version-check = true
root-user-action = ignore
END
pip install --no-cache-dir --no-compile --no-deps --no-index --ignore-installed wheels/*.whl
pip check
find "$packages" -type d -name tests -prune -exec rm -r {} +
# Over half of fontTools is optional compiled copies of modules that it also has in Python.
find "$packages/fontTools" \( -name '*.so' -o -name '*.c' \) -delete

# Python puts this on its path only if it exists at start-up, and a warm Python starts long before
# the first `pip install`.
as_user mkdir -p "$(as_user python3 -m site --user-site)"

sh bytecode.sh

# Tries each library, and leaves matplotlib's list of fonts in the user's cache.
as_user python3 -B - <<'END'
import io

import matplotlib.pyplot as plt
import numpy.testing
import pandas

table = pandas.DataFrame({"x": [1, 2]})
table.to_excel(io.BytesIO(), engine="openpyxl")
table._repr_html_()
table.plot()
plt.savefig(io.BytesIO())
END
