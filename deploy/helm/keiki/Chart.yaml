apiVersion: v2
name: keiki
description: Sandboxes for untrusted code, on many hosts behind one address
version: 0.1.0
appVersion: 0.1.0
# For a container's appArmorProfile, and a preStop hook that sleeps.
kubeVersion: ">=1.30.0-0"
