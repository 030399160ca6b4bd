//! A timer that wakes a device's thread.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// Each expiry is an edge on the descriptor, which need not be read.
pub(crate) struct Timer(OwnedFd);

impl Timer {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(
            TimerfdClockId::Monotonic,
            TimerfdFlags::CLOEXEC,
        )?))
    }

    /// Makes it expire once, `wait` from now, in place of any earlier setting.
    pub(crate) fn set(&self, wait: Duration) {
        // A time of zero would stop it.
        let wait = wait.clamp(
            Duration::from_nanos(1),
            Duration::from_secs(u32::MAX.into()),
        );
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: wait.try_into().unwrap_or_default(),
        };
        // This fails only for a time out of range.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &once);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
