//! A monitor's side of saving its machine, and of rolling it back.

#![expect(unsafe_code, reason = "only a paused machine's memory holds still")]

use std::fs::File;
use std::os::fd::OwnedFd;

use keiki_snapshot::{Layer, PageSet};

use super::channel::Rights;
use super::messages::{Reply, RollBack, Saved};
use super::monitor::Control;
use crate::devices::virtio::fs::Fs;
use crate::error::{Context, Error, Result};
use crate::machine::Paused;
use crate::memory::Target;
use crate::state::MachineState;

impl Control {
    pub(super) fn save(&mut self, file: &File, also: &PageSet) -> Result<Reply> {
        let (_paused, state) = self.pause_and_seal()?;
        // SAFETY: the vCPUs are held and the devices are paused while `_paused` lives.
        let layer = unsafe { self.memory.write_layer(file, &self.pagemap, also) }?;
        Ok(saved(state, layer, false))
    }

    pub(super) fn capture(&mut self) -> Result<Reply> {
        let stage =
            (self.stage.as_ref()).ok_or_else(|| Error::Config("no layer is ready".into()))?;
        let (_paused, state) = self.pause_and_seal()?;
        // SAFETY: the vCPUs are held and the devices are paused while `_paused` lives.
        let (layer, is_mapped) = unsafe { self.memory.capture(stage, &self.pagemap) }?;
        Ok(saved(state, layer, is_mapped))
    }

    /// The workspace's files then hold still until [`Self::release`].
    fn pause_and_seal(&self) -> Result<(Paused, Vec<u8>)> {
        let paused = self.running.pause();
        Fs::seal(&self.fs);
        let state = paused.state()?.encode()?;
        Ok((paused, state))
    }

    pub(super) fn release(&mut self) {
        self.stage = None;
        self.fs.with(Fs::unseal);
    }

    /// A refusal has changed nothing. Any later failure ends the monitor.
    pub(super) fn roll_back(&mut self, order: RollBack, mut rights: Rights) -> Result<Reply> {
        self.running.machine.host.allow_rollback()?;
        let state = MachineState::decode(&order.state)?;
        let socket: OwnedFd = rights.take().context("receive a socket")?;
        let files = (rights.take_many(order.memory_map.layers.len())).context("receive a layer")?;
        let packs = rights.take_many(order.packs).context("receive a pack")?;
        let target = Target {
            map: &order.memory_map,
            files: &files,
            differences: &order.differences,
            is_recent: order.is_recent,
        };

        let paused = self.running.pause();
        self.vsock.with(|vsock| vsock.expect_rollback(socket));
        self.fs.with(|fs| fs.expect_rollback(packs));
        // SAFETY: the vCPUs are held and the devices are paused while `paused` lives.
        let rewound = unsafe { self.memory.rewind(&target, &self.pagemap) };
        match rewound.and_then(|is_mapped| paused.restore(&state).map(|()| is_mapped)) {
            Ok(is_mapped) => Ok(Reply::RolledBack { is_mapped }),
            Err(error) => self.last_word(&Reply::Failed(error.into())),
        }
    }
}

fn saved(state: Vec<u8>, layer: Layer, is_mapped: bool) -> Reply {
    Reply::Saved(Saved {
        state,
        layer,
        is_mapped,
    })
}
