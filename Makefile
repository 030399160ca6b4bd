# make          install what is missing; build keiki, its kernel and the python template
# make demo     the same, then run a pandas job in a sandbox
# make test     the same, then lint and every test
# make lint     only the linters
# make soak     5,000 sandboxes, while their processes are killed at random
# make test-heavy  the tests that are too slow for every change: a browser in a sandbox
# make test-hosts  sandboxes on an emulated Intel processor and on an older kernel
# make test-cluster  the Helm chart, three nodes and two gateways on a real control plane
# make image    the container image, as the OCI layout target/image
# make dist     a tarball and a .deb in target/dist, with the kernels and the python template
# make fuzz     run each fuzz target, or only FUZZ_TARGET, for FUZZ_SECONDS (600)
# make install  copy the programs to $(DESTDIR)$(PREFIX)/bin

PREFIX ?= /usr/local
PROGRAMS := keiki keiki-launcher keiki-vmm keiki-jailer

# Set here so that no setting of Cargo's can put the programs elsewhere.
export CARGO_TARGET_DIR ?= $(CURDIR)/target
BUILT := $(CARGO_TARGET_DIR)/x86_64-unknown-linux-gnu/release
# The tests on real guests run the programs as they are shipped.
TESTED := KEIKI_TESTED_PROGRAM="$(BUILT)/keiki" KEIKI_LAUNCHER="$(BUILT)/keiki-launcher"
# Where rustup puts cargo: for a shell that was started before it did, or a distribution's older one.
export PATH := $(HOME)/.cargo/bin:$(PATH)

.PHONY: all programs demo test lint soak fuzz test-heavy test-hosts test-cluster image dist install install-apparmor
.NOTPARALLEL:

all: programs
	target/release/keiki template build python

programs:
	@scripts/prepare-host.sh build
	cargo build --release --locked
	@mkdir -p target/release
	@ln -sfr $(PROGRAMS:%="$(BUILT)/%") target/release/

demo: all
	target/release/keiki run --workspace examples/sales --code 'import pandas as pd; pd.read_csv("sales.csv").groupby("region").amount.sum()'

# Asks for the tests' packages first, so that sudo is needed once, at the start.
test: test-tools all lint
	@scripts/conformance-tools.sh
	@$(TESTED) scripts/test.sh

lint: test-tools
	@scripts/lint.sh

soak: all
	KEIKI_SOAK_CYCLES=5000 $(TESTED) cargo test --locked --test soak

fuzz:
	@scripts/prepare-host.sh test
	@scripts/fuzz.sh $(FUZZ_TARGET)

.PHONY: test-tools
test-tools:
	@scripts/prepare-host.sh test
	@scripts/python-tools.sh

test-heavy: test-tools all
	$(TESTED) cargo test --workspace --locked --test guests -- --ignored heavy::

test-hosts:
	@scripts/prepare-host.sh hosts
	cargo test --locked --test hosts -- --ignored

test-cluster: image
	@scripts/test-cluster.sh

image: test-tools all
	@scripts/image.sh

dist: all
	@scripts/dist.sh

# `sudo make install` installs what is built, and leaves no files of root's in the checkout.
install: $(if $(SUDO_USER),,programs)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(PROGRAMS:%=target/release/%)

# For hosts such as Ubuntu's, which let only a program with a profile use its own user namespace.
install-apparmor:
	install -d "$(DESTDIR)/etc/apparmor.d"
	sed 's|/usr/local/bin/|$(PREFIX)/bin/|' deploy/apparmor/keiki-launcher >"$(DESTDIR)/etc/apparmor.d/keiki-launcher"
	$(if $(DESTDIR),,apparmor_parser --replace /etc/apparmor.d/keiki-launcher)
