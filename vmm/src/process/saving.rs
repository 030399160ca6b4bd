//! A monitor's side of saving its machine, and of rolling it back.

#![expect(unsafe_code, reason = "only a paused machine's memory holds still")]

use std::fs::File;
use std::os::fd::OwnedFd;

use keiki_snapshot::{Layer, MemoryMap, PageSet};

use super::channel::Rights;
use super::messages::{Reply, RollBack, Saved};
use super::monitor::Control;
use crate::devices::virtio::block::{Layers, ScratchDisk, Store};
use crate::devices::virtio::fs::Fs;
use crate::error::{Context, Error, Result};
use crate::machine::Paused;
use crate::memory::Target;
use crate::state::MachineState;

impl Control {
    pub(super) fn save(&mut self, file: &File, also: &PageSet) -> Result<Reply> {
        let (_paused, mut saved) = self.pause_and_seal()?;
        saved.free = self.memory.free(&self.pagemap)?;
        let also = also.difference(&saved.free);
        // SAFETY: the vCPUs are held and the devices are paused while `_paused` lives.
        saved.layer = unsafe { self.memory.write_layer(file, &self.pagemap, &also) }?;
        Ok(Reply::Saved(saved))
    }

    pub(super) fn capture(&mut self) -> Result<Reply> {
        let stage =
            (self.stage.as_ref()).ok_or_else(|| Error::Config("no layer is ready".into()))?;
        let (_paused, mut saved) = self.pause_and_seal()?;
        // SAFETY: the vCPUs are held and the devices are paused while `_paused` lives.
        (saved.layer, saved.is_mapped) = unsafe { self.memory.capture(stage, &self.pagemap) }?;
        Ok(Reply::Saved(saved))
    }

    /// The workspace's files then hold still until [`Self::release`], and the disk until
    /// [`Self::release_disk`]. Returns all but the memory.
    fn pause_and_seal(&self) -> Result<(Paused, Saved)> {
        let paused = self.running.pause();
        Fs::seal(&self.fs);
        let disk = self.disk.as_ref().map(|it| it.with(ScratchDisk::seal));
        let saved = Saved {
            state: paused.state()?.encode()?,
            layer: Layer::default(),
            is_mapped: false,
            free: PageSet::default(),
            disk: disk.unwrap_or_default(),
        };
        Ok((paused, saved))
    }

    pub(super) fn release(&mut self) {
        self.stage = None;
        self.fs.with(Fs::unseal);
    }

    /// Serves the disk again, out of `store` if there is one.
    pub(super) fn release_disk(&self, store: Option<Store>) {
        if let Some(disk) = &self.disk {
            disk.with(|it| it.unseal(store));
            disk.ring();
        }
    }

    /// A refusal has changed nothing. Any later failure ends the monitor.
    pub(super) fn roll_back(&mut self, order: RollBack, mut rights: Rights) -> Result<Reply> {
        self.running.machine.host.allow_rollback()?;
        let state = MachineState::decode(&order.state)?;
        let socket: OwnedFd = rights.take().context("receive a socket")?;
        let files = (rights.take_many(order.memory_map.layers.len())).context("receive a layer")?;
        let packs = rights.take_many(order.packs).context("receive a pack")?;
        let disk = receive_disk(order.disk.as_ref(), &mut rights)?;
        if disk.is_some() != self.disk.is_some() {
            return Err(Error::InvalidState("it is of another machine".into()));
        }
        let target = Target {
            map: &order.memory_map,
            files: &files,
            differences: &order.differences,
            is_recent: order.is_recent,
        };

        let paused = self.running.pause();
        self.vsock.with(|vsock| vsock.expect_rollback(socket));
        self.fs.with(|fs| fs.expect_rollback(packs));
        self.release_disk(disk);
        // SAFETY: the vCPUs are held and the devices are paused while `paused` lives.
        let rewound = unsafe { self.memory.rewind(&target, &self.pagemap) };
        match rewound.and_then(|is_mapped| paused.restore(&state).map(|()| is_mapped)) {
            Ok(is_mapped) => Ok(Reply::RolledBack { is_mapped }),
            Err(error) => self.last_word(&Reply::Failed(error.into())),
        }
    }
}

pub(super) fn receive_layers(map: &MemoryMap, rights: &mut Rights) -> Result<Layers> {
    let files = rights.take_many(map.layers.len());
    Layers::new(map, files.context("receive a disk's layers")?)
}

pub(super) fn receive_disk(map: Option<&MemoryMap>, rights: &mut Rights) -> Result<Option<Store>> {
    let Some(map) = map else { return Ok(None) };
    let layers = receive_layers(map, rights)?;
    Ok(Some(
        layers.beneath(rights.take().context("receive a disk")?),
    ))
}
