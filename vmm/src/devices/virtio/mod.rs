//! Virtio 1.2 devices.
//!
//! A device implements [`Device`] and sees only its queues. The registers, feature negotiation,
//! interrupts and saving that all of them share are in [`mmio`].

pub(crate) mod balloon;
pub(crate) mod block;
mod buffers;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod driver;
pub(crate) mod entropy;
pub(crate) mod fs;
pub(crate) mod mmio;
pub(crate) mod net;
pub(crate) mod pmem;
mod queue;
#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod specimens;
pub(crate) mod vsock;

use std::os::fd::BorrowedFd;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::queue::Queue;
use super::meter::Meter;
use crate::error::Result;

pub(crate) trait Device: Send {
    /// The device's name in errors and in saved state.
    const NAME: &'static str;
    /// Its type (virtio 1.2, chapter 5).
    const ID: u32;
    /// The largest size of each of its queues.
    const QUEUE_SIZES: &'static [u16];
    /// Changes whenever [`Self::State`] does.
    const STATE_VERSION: u16;

    type State: Serialize + DeserializeOwned;

    /// The features that it offers, besides those of every device.
    fn features(&self) -> u64 {
        0
    }

    /// Learns which features the driver took, before the first turn of work.
    fn negotiate(&mut self, _features: u64) {}

    /// The configuration space.
    fn config(&self) -> Vec<u8>;

    /// Takes the driver's write to the configuration space.
    fn write_config(&mut self, _offset: u64, _data: &[u8]) {}

    /// The descriptors that become readable when the host's side has work.
    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// Does all the work that there is, from the guest and from the host.
    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work;

    /// Completes or puts back the chains that it holds between turns, so that it can be saved.
    fn settle(&mut self, _queues: &mut [Queue], _meter: &Meter) -> Work {
        Ok(())
    }

    /// Forgets what belonged to the driver that has just reset the device.
    fn reset(&mut self);

    fn save(&self) -> Result<Self::State>;

    /// Loads `state`, which is as untrusted as any input, into a new device.
    fn restore(&mut self, state: Self::State) -> Result<()>;
}

/// What comes of working on a device's queues.
pub(crate) type Work<T = ()> = std::result::Result<T, Violation>;

/// The mask with these bits set.
const fn features<const N: usize>(bits: [u32; N]) -> u64 {
    let (mut mask, mut rest) = (0, bits.as_slice());
    while let [bit, others @ ..] = rest {
        (mask, rest) = (mask | 1 << *bit, others);
    }
    mask
}

/// A breach of the specification by the guest's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("a queue's rings are malformed")]
    Ring,
    #[error("a descriptor chain is cut short, looped or too long")]
    Chain,
    #[error("a descriptor points outside RAM")]
    Address,
    #[error("a buffer is too short")]
    ShortBuffer,
}

/// A violation and where it happened. It ends the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the guest broke the rules of {device}: {violation}")]
pub(crate) struct Failure {
    device: &'static str,
    violation: Violation,
}
