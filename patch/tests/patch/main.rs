//! Patches and output directories, checked against the real git.

#![cfg(test)]

mod format;
mod git;
mod ignores;
mod limits;
mod names;
mod output;
mod random;
mod round_trip;
mod tree;
