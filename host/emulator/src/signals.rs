//! Catches the signals that are meant for the program, for as long as it runs.
//!
//! A handler can do little, so it writes the signal as one byte to a pipe, and a thread passes it
//! on. signal-hook would do the same, but cannot give back the dispositions that it found.

#![expect(
    unsafe_code,
    reason = "signal dispositions and masks have no safe interface"
)]

use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::{mem, ptr};

use keiki_emulator_agent::control::Signal;

const FORWARDED: [c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

/// Marks, in the pipe's byte, a signal that a terminal sent.
const FROM_TERMINAL: u8 = 0x80;

/// The byte that ends the thread.
const STOP: u8 = 0;

/// Never closed, so that a late handler cannot write to a descriptor that has been reused.
static PIPE: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();

/// Dispositions belong to the process, so catchers take turns.
static TURN: Mutex<()> = Mutex::new(());

/// Diverts signals until it is dropped. Those that were ignored, as under nohup, stay ignored.
pub(crate) struct Catcher {
    displaced: Vec<(c_int, libc::sigaction)>,
    thread: Option<JoinHandle<()>>,
    _turn: MutexGuard<'static, ()>,
}

impl Catcher {
    /// Calls `deliver` for each signal, on a thread of its own.
    pub(crate) fn start(deliver: impl Fn(Signal) + Send + 'static) -> io::Result<Self> {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let fresh = io::pipe()?;
        let mut pipe = &PIPE.get_or_init(|| fresh).0;
        let thread = thread::Builder::new().spawn(move || {
            let mut byte = [STOP];
            while pipe.read_exact(&mut byte).is_ok() && byte != [STOP] {
                let [byte] = byte;
                deliver(Signal {
                    number: (byte & !FROM_TERMINAL).into(),
                    to_group: byte & FROM_TERMINAL != 0,
                });
            }
        })?;

        let mut ours = blank_action();
        ours.sa_sigaction = handler as *const () as libc::sighandler_t;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
        let displaced = FORWARDED
            .into_iter()
            .filter(|&signal| swap_action(signal, None).sa_sigaction != libc::SIG_IGN)
            .map(|signal| (signal, swap_action(signal, Some(&ours))))
            .collect();
        Ok(Self {
            displaced,
            thread: Some(thread),
            _turn: turn,
        })
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        for (signal, action) in &self.displaced {
            swap_action(*signal, Some(action));
        }
        post(STOP);
        self.thread.take().map(JoinHandle::join);
    }
}

extern "C" fn handler(signal: c_int, info: &libc::siginfo_t, _context: *mut c_void) {
    let origin = if info.si_code == libc::SI_KERNEL {
        FROM_TERMINAL
    } else {
        0
    };
    post(signal as u8 | origin);
}

/// Safe in a handler: one atomic load, and one bare system call that leaves `errno` alone.
fn post(byte: u8) {
    if let Some((_, pipe)) = PIPE.get() {
        let _ = rustix::io::write(pipe, &[byte]);
    }
}

fn blank_action() -> libc::sigaction {
    // SAFETY: all zeros is the default disposition, with no flags and an empty mask.
    unsafe { mem::zeroed() }
}

/// Returns the action that `signal` had, and sets `new` if there is one.
fn swap_action(signal: c_int, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = blank_action();
    // SAFETY: the pointers come from references or are null. The action is either one that the
    // process had before, or `handler`, which is async-signal-safe and has SA_SIGINFO's signature.
    unsafe { libc::sigaction(signal, new.map_or(ptr::null(), ptr::from_ref), &mut old) };
    old
}

/// Makes the calling thread's reads and writes fail where they would otherwise stop the process
/// (SIGTTIN) or kill it (SIGPIPE).
pub(crate) fn prefer_errors() {
    let mut set = blank_action().sa_mask;
    // SAFETY: `set` is an initialised, empty set, and only this thread's mask changes.
    unsafe {
        libc::sigaddset(&mut set, libc::SIGTTIN);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}
