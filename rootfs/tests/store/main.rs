//! The store, through its public interface. The end-to-end tests mount its images in a guest.

#![cfg(test)]

mod archives;
mod files;
mod formats;
mod keeping;
mod merging;
mod model;
mod refusals;
mod rig;
mod stock;
