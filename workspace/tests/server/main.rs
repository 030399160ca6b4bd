//! The server as a guest meets it: every test speaks FUSE's bytes to `Server::handle`.

#![cfg(test)]

mod confinement;
mod copy;
mod damage;
mod files;
mod guest;
mod hostile;
mod lifecycle;
mod limits;
mod masks;
mod model;
mod mounts;
mod owners;
mod quota;
mod review;
mod rig;
mod saving;
mod snapshot;
mod wire;
mod xattrs;
