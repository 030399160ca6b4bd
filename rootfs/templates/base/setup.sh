#!/bin/sh
# Follows the scripts of the node and python templates, in the root that E2B's SDKs ask for.
set -eu

python3 -B -c 'import bs4, requests, scipy.stats, seaborn, sklearn.linear_model'
