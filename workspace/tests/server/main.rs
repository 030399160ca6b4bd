//! The server as a guest meets it: every test speaks FUSE's bytes to `Server::handle`.

#![cfg(test)]

mod confinement;
mod copy;
mod files;
mod guest;
mod hostile;
mod lifecycle;
mod limits;
mod model;
mod owners;
mod rig;
mod wire;
