//! Connects a standalone machine's serial port to the host.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmm_sys_util::eventfd::EventFd;

use super::{Count, Rate};
use crate::devices::limiter::Bucket;
use crate::devices::serial::Sink;
use crate::error::{Context, Result};
use crate::events::EventLoop;
use crate::machine::Machine;

/// The guest's bytes that went nowhere.
#[derive(Default)]
pub(super) struct Losses {
    pub(super) refused: Count,
    pub(super) over_limit: Count,
}

struct Output {
    file: File,
    limit: Option<Bucket>,
    losses: Arc<Losses>,
}

pub(super) fn output(file: File, limit: Rate, losses: Arc<Losses>) -> Sink {
    Box::new(Output {
        file,
        limit: Bucket::new(limit),
        losses,
    })
}

impl Write for Output {
    /// Never fails, since a reader may catch up or come back.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self
            .limit
            .as_mut()
            .is_some_and(|limit| limit.wait(Instant::now()).is_some())
        {
            self.losses.over_limit.add(bytes.len() as u64);
        } else if self.file.write_all(bytes).is_err() {
            self.losses.refused.add(bytes.len() as u64);
        } else if let Some(limit) = &mut self.limit {
            limit.charge(bytes.len());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Has the guest read from `input`, which is taken from only as fast as the guest reads.
pub(super) fn forward(
    input: OwnedFd,
    machine: &Arc<Machine>,
    events: &mut EventLoop,
) -> Result<()> {
    let bell = EventFd::new(libc::EFD_CLOEXEC).context("create an event")?;
    let sources = vec![input.as_raw_fd(), bell.as_raw_fd()];
    let machine = machine.clone();
    machine.devices.serial.has_room.get_or_init(|| bell);
    // Other processes share the descriptor's flags, so it stays blocking and is polled first.
    let read = move |bytes: &mut [u8]| match poll(
        &mut [PollFd::new(&input, PollFlags::IN)],
        Some(&Timespec::default()),
    ) {
        Ok(1) => rustix::io::read(&input, bytes).unwrap_or(0),
        _ => 0,
    };
    events.on_edge(
        sources,
        move || while machine.devices.serial.feed(&read) > 0 {},
    );
    Ok(())
}
