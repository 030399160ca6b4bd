//! What the targets in `fuzz/` do to the devices. Each function panics when it has found a fault.

#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a panic is how a fuzzer learns of a fault"
)]

mod state;
mod virtio;
mod vsock;

pub use self::state::{restore_machine, sound_machine};
pub use self::virtio::{Kind, Step, drive};
pub use self::vsock::{Packet, VsockStep, converse};
use super::virtio::Device;
use super::virtio::driver::{Driver, new_ram};
use super::virtio::mmio::Transport;
use crate::memory::Ram;

/// Places in some bytes, and what to put there.
pub type Damage = Vec<(u16, u8)>;

thread_local! {
    static RAM: &'static Ram = new_ram();
}

/// A device that no driver has touched, in RAM that nothing is left in.
fn plug<D: Device>(device: D) -> Driver<D> {
    let ram = RAM.with(|it| *it);
    ram.discard_all();
    Driver::in_ram(device, ram)
}

fn spoil(bytes: &mut [u8], damage: &Damage) {
    for (place, value) in damage {
        if let Some(byte) = bytes.get_mut(usize::from(*place)) {
            *byte = *value;
        }
    }
}

/// Moves the guest to a `fresh` device by a snapshot, unless that is refused.
fn migrate<D: Device>(driver: &mut Driver<D>, fresh: D, damage: &Damage) {
    let _ = driver.device.pause();
    let saved = driver.device.save();
    driver.device.resume();
    let Ok(saved) = saved else { return };
    let mut bytes = postcard::to_stdvec(&saved).unwrap();
    spoil(&mut bytes, damage);
    let mut copy = Driver::in_ram(fresh, RAM.with(|it| *it));
    if postcard::from_bytes(&bytes).is_ok_and(|saved| copy.device.restore(&saved).is_ok()) {
        copy.cursors.clone_from(&driver.cursors);
        *driver = copy;
    }
}
