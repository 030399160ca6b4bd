//! The main thread's event loop, which serves the devices that have no thread of their own.

use std::os::fd::RawFd;
use std::sync::Arc;

use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};

use crate::devices::virtio::mmio::Transport;
use crate::error::{Context, Result};
use crate::fatal;
use crate::machine::Machine;

/// How many events are taken at once.
const MAX_EVENTS: usize = 16;

pub(crate) struct EventLoop(EventManager<Box<dyn MutEventSubscriber>>);

struct Watcher<F> {
    sources: Vec<RawFd>,
    interest: EventSet,
    action: F,
}

impl EventLoop {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(
            EventManager::new_with_capacity(MAX_EVENTS).context("create the event loop")?,
        ))
    }

    /// Calls `action` whenever one of `sources`, which must stay open, becomes readable. So an
    /// eventfd or a timer need not be read.
    pub(crate) fn on_edge(&mut self, sources: Vec<RawFd>, action: impl FnMut() + 'static) {
        let interest = EventSet::IN | EventSet::EDGE_TRIGGERED;
        self.0.add_subscriber(Box::new(Watcher {
            sources,
            interest,
            action,
        }));
    }

    /// Calls `action` for as long as one of `sources` is readable.
    pub(crate) fn while_readable(&mut self, sources: Vec<RawFd>, action: impl FnMut() + 'static) {
        self.0.add_subscriber(Box::new(Watcher {
            sources,
            interest: EventSet::IN,
            action,
        }));
    }

    pub(crate) fn serve(&mut self, machine: &Arc<Machine>, device: Arc<dyn Transport>) {
        let machine = machine.clone();
        self.on_edge(device.events(), move || {
            if let Err(failure) = device.process() {
                machine.stop(failure.into());
            }
        });
    }

    /// Waits for events, for ever if `milliseconds` is negative, and acts on them.
    pub(crate) fn turn(&mut self, milliseconds: i32) -> Result<()> {
        self.0
            .run_with_timeout(milliseconds)
            .map(drop)
            .context("wait for events")
    }
}

impl<F: FnMut()> MutEventSubscriber for Watcher<F> {
    fn init(&mut self, ops: &mut EventOps<'_>) {
        for fd in &self.sources {
            if let Err(error) = ops.add(Events::new_raw(*fd, self.interest)) {
                fatal::exit(format_args!(
                    "the monitor cannot watch a descriptor: {error}"
                ));
            }
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps<'_>) {
        (self.action)();
    }
}
