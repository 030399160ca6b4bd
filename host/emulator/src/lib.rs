//! An emulated host with a working KVM, for machines that have none.
