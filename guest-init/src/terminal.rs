//! A pseudo-terminal for a job.

use std::io;
use std::os::fd::OwnedFd;

use keiki_protocol::Window;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{self, OFlags, Uid};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions, Winsize};

use crate::poller::Poller;

/// More than the kernel holds for a terminal, most of which `FIONREAD` does not count.
pub(crate) const MAX_BUFFERED_BYTES: usize = 1 << 20;

const FLAGS: OpenptFlags = OpenptFlags::RDWR
    .union(OpenptFlags::NOCTTY)
    .union(OpenptFlags::CLOEXEC);

pub(crate) struct Terminal {
    /// Watched, and never blocks.
    pub(crate) master: OwnedFd,
    pub(crate) slave: OwnedFd,
}

impl Terminal {
    /// Also returns a second descriptor of the master, for input.
    pub(crate) fn open(
        window: Window,
        owner: Uid,
        poller: &mut Poller,
    ) -> io::Result<(Self, OwnedFd)> {
        let master = pty::openpt(FLAGS)?;
        pty::unlockpt(&master)?;
        let slave = pty::ioctl_tiocgptpeer(&master, FLAGS)?;
        fs::fchown(&slave, Some(owner), None)?;
        let mut settings = termios::tcgetattr(&slave)?;
        settings.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
        resize(&master, window)?;

        fs::fcntl_setfl(&master, OFlags::NONBLOCK)?;
        let keyboard = master.try_clone()?;
        poller.watch(&master)?;
        poller.watch(&keyboard)?;
        Ok((Self { master, slave }, keyboard))
    }
}

/// Whether a read of the terminal would have to wait.
pub(crate) fn is_drained(master: &OwnedFd) -> bool {
    pty::ioctl_tiocgptpeer(master, FLAGS).is_ok_and(|slave| {
        poll(
            &mut [PollFd::new(&slave, PollFlags::IN)],
            Some(&Timespec::default()),
        ) == Ok(0)
    })
}

/// The kernel tells the foreground job.
pub(crate) fn resize(master: &OwnedFd, window: Window) -> rustix::io::Result<()> {
    let narrow = |count: u32| count.try_into().unwrap_or(u16::MAX);
    let size = Winsize {
        ws_row: narrow(window.rows),
        ws_col: narrow(window.columns),
        ws_xpixel: 0,
        ws_ypixel: 0,
    };
    termios::tcsetwinsize(master, size)
}
