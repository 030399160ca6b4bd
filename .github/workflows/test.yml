name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      # Fail, and do not fall back to the emulated host.
      KEIKI_HOST: kvm
    steps:
      - uses: actions/checkout@v4
      - name: Let the runner use KVM and user namespaces
        run: |
          sudo chmod 666 /dev/kvm
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install Rust
        run: |
          rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
          rustup default 1.95
      - name: Cache the kernel
        uses: actions/cache@v4
        with:
          path: ~/.local/share/keiki/cache/kernel-*
          key: kernel-${{ hashFiles('kernel-config/fragments/*', 'kernel-config/patches/*') }}
      - run: make test
