//! Catches the signals that are meant for the programs, for as long as any runs.
//!
//! A handler can do little, so it writes the signal as one byte to a pipe, and a thread passes it
//! on. signal-hook would do the same, but cannot give back the dispositions that it found.

#![expect(
    unsafe_code,
    reason = "signal dispositions and masks have no safe interface"
)]

use std::ffi::{c_int, c_void};
use std::io::{self, PipeReader, PipeWriter, Read};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::{mem, ptr};

use keiki_emulator_agent::control::Signal;

const FORWARDED: [c_int; 5] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGTERM,
    libc::SIGWINCH,
];

/// Marks, in the pipe's byte, a signal that a terminal sent.
const FROM_TERMINAL: u8 = 0x80;

/// The byte that ends the thread.
const STOP: u8 = 0;

/// Never closed, so that a late handler cannot write to a descriptor that has been reused.
static PIPE: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();

/// Dispositions belong to the process, so the first catcher sets them and the last gives them back.
static DIVERSION: Mutex<Option<Diversion>> = Mutex::new(None);

/// It has a lock of its own, since the thread that reads it is joined under the other.
static RECIPIENTS: Mutex<Vec<Recipient>> = Mutex::new(Vec::new());

type Recipient = Arc<dyn Fn(Signal) + Send + Sync>;

/// Gets signals until it is dropped. Those that were ignored, as under nohup, stay ignored.
pub(crate) struct Catcher(Recipient);

impl Catcher {
    /// Calls `deliver` for each signal, on another thread.
    pub(crate) fn start(deliver: impl Fn(Signal) + Send + Sync + 'static) -> io::Result<Self> {
        // On failure this is dropped after the lock, which it needs.
        let catcher = Self(Arc::new(deliver));
        let mut diversion = lock(&DIVERSION);
        lock(&RECIPIENTS).push(catcher.0.clone());
        if diversion.is_none() {
            *diversion = Some(Diversion::start()?);
        }
        Ok(catcher)
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        let mut diversion = lock(&DIVERSION);
        lock(&RECIPIENTS).retain(|recipient| !Arc::ptr_eq(recipient, &self.0));
        if lock(&RECIPIENTS).is_empty() {
            *diversion = None;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Diversion {
    displaced: Vec<(c_int, libc::sigaction)>,
    thread: Option<JoinHandle<()>>,
}

impl Diversion {
    fn start() -> io::Result<Self> {
        let fresh = io::pipe()?;
        let mut pipe = &PIPE.get_or_init(|| fresh).0;
        let thread = thread::Builder::new().spawn(move || {
            let mut byte = [STOP];
            while pipe.read_exact(&mut byte).is_ok() && byte != [STOP] {
                let [byte] = byte;
                for deliver in lock(&RECIPIENTS).iter() {
                    deliver(Signal {
                        number: (byte & !FROM_TERMINAL).into(),
                        to_group: byte & FROM_TERMINAL != 0,
                    });
                }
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
        })
    }
}

impl Drop for Diversion {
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

/// Starts a thread whose reads and writes fail where they would otherwise stop the process
/// (SIGTTIN) or kill it (SIGPIPE).
pub(crate) fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().spawn(move || {
        prefer_errors();
        work()
    })
}

fn prefer_errors() {
    let mut set = blank_action().sa_mask;
    // SAFETY: `set` is an initialised, empty set, and only this thread's mask changes.
    unsafe {
        libc::sigaddset(&mut set, libc::SIGTTIN);
        libc::sigaddset(&mut set, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &set, ptr::null_mut());
    }
}
