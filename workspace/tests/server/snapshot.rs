//! The owner's side of a save, in the order that a sandbox goes through it.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use keiki_workspace::{Binding, Server, State, choose_packs, write_pack};

use crate::guest::Guest;
use crate::rig::*;

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub(crate) state: State,
    pub(crate) packs: Vec<Arc<File>>,
}

impl Snapshot {
    /// Saves a server whose data is in `rig`'s scratch directory and in the `earlier` packs.
    pub(crate) fn take(guest: &mut Guest, rig: &Rig, earlier: &[Arc<File>]) -> Self {
        let state = sealed_state(&mut guest.server);
        let chosen = choose_packs(&state, &borrow(earlier)).unwrap();
        let mut packs: Vec<_> = chosen.iter().map(|&it| earlier[it].clone()).collect();
        let (scratch, output) = (open_path(&rig.scratch()), tempfile::tempfile().unwrap());
        let (kept, others) = (borrow(&packs), borrow(earlier));
        if write_pack(&state, scratch.as_fd(), &kept, &others, &output).unwrap() {
            packs.push(output.into());
        }
        guest.server.unseal();
        Self { state, packs }
    }

    /// Replaces the guest's server with a new one, which has nothing of the old one's scratch.
    pub(crate) fn resume(&self, guest: &mut Guest, rig: &Rig, binding: Binding) {
        guest.server = Server::restore(self.state.clone()).unwrap();
        rig.clear_scratch();
        let packs = duplicate(&self.packs);
        guest.server.bind(Binding { packs, ..binding }).unwrap();
    }

    pub(crate) fn revert(&self, server: &mut Server) {
        let (state, packs) = (self.state.clone(), duplicate(&self.packs));
        server.revert(state, packs).unwrap();
    }
}

/// Seals the server, and returns its state after a trip through its encoding.
pub(crate) fn sealed_state(server: &mut Server) -> State {
    if server.needs_rescue() {
        server.tend();
    }
    server.seal();
    let state = server.save().unwrap();
    assert_eq!(state.has_files(), server.changes() > 0);
    serde_json::from_slice(&serde_json::to_vec(&state).unwrap()).unwrap()
}

pub(crate) fn duplicate(packs: &[Arc<File>]) -> Vec<OwnedFd> {
    let copies = packs.iter().map(|it| it.try_clone().unwrap().into());
    copies.collect()
}

fn borrow(packs: &[Arc<File>]) -> Vec<BorrowedFd<'_>> {
    packs.iter().map(AsFd::as_fd).collect()
}
