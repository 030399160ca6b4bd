//! The crate against a real registry and real tools, and against servers that misbehave.

#![cfg(test)]

mod archives;
mod faults;
mod fixture;
mod logins;
mod manifests;
mod mock;
mod real;
