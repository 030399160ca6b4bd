//! The stored form of a machine.
