//! Virtio 1.2 devices.
//!
//! A device implements [`Device`] and sees only its queues. The registers, feature negotiation,
//! interrupts and saving that all of them share are in [`mmio`].

mod buffers;
#[cfg(test)]
mod driver;
pub(crate) mod fs;
pub(crate) mod mmio;
pub(crate) mod pmem;
mod queue;
pub(crate) mod vsock;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::queue::Queue;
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

    /// The configuration space, which no driver can change.
    fn config(&self) -> Vec<u8>;

    /// Does all the work that there is, from the guest and from the host.
    fn process(&mut self, queues: &mut [Queue]) -> std::result::Result<(), Violation>;

    /// Forgets what belonged to the driver that has just reset the device.
    fn reset(&mut self);

    fn save(&self) -> Result<Self::State>;

    /// Loads `state`, which is as untrusted as any input, into a new device.
    fn restore(&mut self, state: Self::State) -> Result<()>;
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
