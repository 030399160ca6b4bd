#!/usr/bin/env bash
# Runs tests/cluster in namespaces of its own, where it reaches nothing and leaves no process.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/cluster-tools
PATH=$tools/bin:$PATH:/usr/sbin

if ! hash etcd helm kubectl kube-apiserver kube-controller-manager 2>/dev/null; then
    hash micromamba 2>/dev/null || {
        echo "keiki: install etcd, helm, kubectl, kube-apiserver and kube-controller-manager, or micromamba to fetch them" >&2
        exit 1
    }
    micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
        etcd kubernetes-client=1.34 kubernetes-helm kubernetes-server=1.34
fi

target/release/keiki template build base
((EUID == 0)) || as_root=--map-root-user
export PYTHONPATH=$PWD/clients/python:$PWD/tests/service
cd tests/cluster
exec unshare ${as_root:+"$as_root"} --net --pid --mount-proc --kill-child \
    ../../target/venv/bin/python -B -W ignore::ResourceWarning -m unittest --verbose --failfast story
