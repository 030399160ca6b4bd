//! The signals that ask keiki to stop.
//!
//! The first cancels a build, or is passed on to the job. A second ends keiki at once, and with it
//! its sandbox, which the launcher then cleans up after.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::{flag, low_level};

pub(crate) struct Signals {
    pub(crate) cancel: Arc<AtomicBool>,
    number: Arc<AtomicUsize>,
    /// Becomes readable when a signal arrives.
    bell: UnixStream,
    passed_on: bool,
}

impl Signals {
    pub(crate) fn catch() -> io::Result<Self> {
        let (cancel, number) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let (bell, ringer) = UnixStream::pair()?;
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM]
            .into_iter()
            .filter(|it| !is_ignored(*it))
        {
            flag::register_conditional_shutdown(signal, 128 + signal, cancel.clone())?;
            flag::register_usize(signal, number.clone(), signal as usize)?;
            flag::register(signal, cancel.clone())?;
            low_level::pipe::register(signal, ringer.try_clone()?)?;
        }
        Ok(Self {
            cancel,
            number,
            bell,
            passed_on: false,
        })
    }

    fn received(&self) -> Option<i32> {
        Some(self.number.load(Ordering::SeqCst) as i32).filter(|number| *number != 0)
    }

    /// The status that a shell would show, if a signal has arrived.
    pub(crate) fn status(&self) -> Option<u8> {
        self.received().map(|number| 128 + number as u8)
    }

    /// What to watch until [`Self::take`] has returned the signal.
    pub(crate) fn bell(&self) -> Option<BorrowedFd<'_>> {
        (!self.passed_on).then(|| self.bell.as_fd())
    }

    /// The same, for another thread.
    pub(crate) fn own_bell(&self) -> io::Result<OwnedFd> {
        self.bell.as_fd().try_clone_to_owned()
    }

    /// A function that returns once a signal has arrived.
    pub(crate) fn waiter(&self) -> io::Result<impl FnOnce() + Send + use<>> {
        let bell = self.own_bell()?;
        Ok(move || while poll(&mut [PollFd::new(&bell, PollFlags::IN)], None).is_err() {})
    }

    /// For a command that has nothing to wind up: the first signal does what a second would.
    pub(crate) fn stop_at_once(&self) {
        self.cancel.store(true, Ordering::SeqCst);
    }

    /// The signal that has arrived, once.
    pub(crate) fn take(&mut self) -> Option<i32> {
        let signal = self.received().filter(|_| !self.passed_on)?;
        self.passed_on = true;
        Some(signal)
    }
}

/// As under `nohup`, or in the background of a script.
#[expect(unsafe_code, reason = "no dependency reads a signal's disposition")]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new one the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
