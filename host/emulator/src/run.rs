//! One run of a program, from QEMU's start to the last byte of output.
//!
//! Each source of news has a thread that blocks on it and posts [`Event`]s, so that [`Run::follow`]
//! can tell the story in order. The threads end when QEMU does.

use std::fs;
use std::io::{self, IsTerminal, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use keiki_emulator_agent::control::{self, Launch, Report, Signal};
use keiki_emulator_agent::{file_identity, relay};
use rustix::io::Errno;

use crate::qemu::{Boot, Qemu};
use crate::signals::{self, Catcher};
use crate::{Command, Error, console};

/// A boot takes seconds; this is for one that hangs.
const BOOT_TIME_LIMIT: Duration = Duration::from_secs(300);

/// How often a background job looks whether it has been given the terminal.
const FOREGROUND_POLL_INTERVAL: Duration = Duration::from_millis(100);

enum Event {
    Report(Report),
    Signal(Signal),
    /// Standard output or standard error is complete.
    Drained(io::Result<()>),
    /// The emulated host has died or hung.
    Lost,
}

#[derive(Clone, Copy)]
enum Ending {
    Status(ExitStatus),
    Lost,
}

/// Boots the emulated host and runs `command`, which is resolved.
pub(crate) fn run(boot: &Boot, command: &Command) -> Result<ExitStatus, Error> {
    let (post, events) = mpsc::channel();
    let signal_post = post.clone();
    let _catcher = Catcher::start(move |signal| drop(signal_post.send(Event::Signal(signal))))
        .map_err(Error::Qemu)?;
    Run::start(boot, command, &post)
        .map_err(Error::Qemu)?
        .follow(command, &events)
}

struct Run {
    qemu: Qemu,
    control: UnixStream,
    stdin: UnixStream,
    console: JoinHandle<String>,
}

impl Run {
    fn start(boot: &Boot, command: &Command, post: &Sender<Event>) -> io::Result<Self> {
        let (qemu, ports) = Qemu::start(boot, command)?;
        relay_reports(ports.control.try_clone()?, post.clone())?;
        relay_output(ports.stdout, io::stdout(), post.clone())?;
        relay_output(ports.stderr, io::stderr(), post.clone())?;
        Ok(Self {
            qemu,
            control: ports.control,
            stdin: ports.stdin,
            console: spawn(move || console::last_lines(ports.console))?,
        })
    }

    fn follow(mut self, command: &Command, events: &Receiver<Event>) -> Result<ExitStatus, Error> {
        let mut started = false;
        let mut ending = None;
        let mut outputs = Vec::new();
        // A message that cannot be sent means that QEMU has died, which `Lost` is about to say.
        loop {
            let patience = if started {
                Duration::MAX
            } else {
                BOOT_TIME_LIMIT
            };
            match events.recv_timeout(patience).unwrap_or(Event::Lost) {
                Event::Report(Report::Ready) => {
                    drop(control::send(&self.control, &launch(command)))
                }
                Event::Report(Report::Started) => {
                    started = true;
                    let port = self.stdin.try_clone().map_err(Error::Qemu)?;
                    spawn(move || relay::send(Input(io::stdin()), port)).map_err(Error::Qemu)?;
                }
                Event::Report(Report::CannotExecute(errno)) => {
                    let program = command.program.clone();
                    let source = io::Error::from_raw_os_error(errno);
                    return Err(Error::Execute { program, source });
                }
                Event::Report(Report::Failed(why)) => {
                    return Err(Error::Agent(console::escape(&why)));
                }
                Event::Report(Report::Ended(status)) => {
                    ending = Some(Ending::Status(ExitStatus::from_raw(status)));
                }
                Event::Signal(signal) if started && ending.is_none() => {
                    drop(control::send(&self.control, &signal));
                }
                Event::Signal(signal) => return Ok(ExitStatus::from_raw(signal.number)),
                Event::Drained(outcome) => outputs.push(outcome),
                Event::Lost => {
                    self.qemu.stop();
                    ending = Some(Ending::Lost);
                }
            }
            // Even after a crash, the output that got out is passed on.
            match (ending, outputs.as_slice()) {
                (Some(Ending::Lost), [_, _]) => return Err(self.post_mortem(started)),
                (Some(Ending::Status(status)), [_, _]) => {
                    let delivered: io::Result<()> = outputs.into_iter().collect();
                    return delivered.map(|()| status).map_err(Error::Output);
                }
                _ => {}
            }
        }
    }

    fn post_mortem(self, started: bool) -> Error {
        let mut console = self.console.join().unwrap_or_default();
        if console.is_empty() {
            console.push_str("(nothing; QEMU may have been killed for want of memory)");
        }
        if started {
            Error::Crashed { console }
        } else {
            Error::Boot { console }
        }
    }
}

fn launch(command: &Command) -> Launch {
    let (stdout, stderr) = (io::stdout(), io::stderr());
    Launch {
        program: command.program.clone().into(),
        args: command.args.clone(),
        env: command.env.clone(),
        directory: command.directory.clone().into(),
        umask: umask().unwrap_or(0o022),
        writable: command.writable.iter().map(Into::into).collect(),
        terminals: [
            io::stdin().is_terminal(),
            stdout.is_terminal(),
            stderr.is_terminal(),
        ],
        merge_outputs: file_identity(stdout).ok() == file_identity(stderr).ok(),
        now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

/// umask(2) cannot read the mask without changing it under other threads.
fn umask() -> Option<u32> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status
        .lines()
        .find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(mask.trim(), 8).ok()
}

fn relay_reports(port: UnixStream, post: Sender<Event>) -> io::Result<JoinHandle<()>> {
    spawn(move || {
        while let Ok(report) = control::receive(&port) {
            drop(post.send(Event::Report(report)));
        }
        drop(post.send(Event::Lost));
    })
}

fn relay_output(
    port: UnixStream,
    sink: impl AsFd + Send + 'static,
    post: Sender<Event>,
) -> io::Result<JoinHandle<()>> {
    spawn(move || drop(post.send(Event::Drained(relay::receive(&port, sink)))))
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().spawn(move || {
        signals::prefer_errors();
        work()
    })
}

/// Standard input, unbuffered. While we are a background job, a terminal has nothing for us.
struct Input(io::Stdin);

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match rustix::io::read(&self.0, buffer) {
            Err(Errno::IO) if self.0.is_terminal() => {
                thread::sleep(FOREGROUND_POLL_INTERVAL);
                Err(io::ErrorKind::WouldBlock.into())
            }
            outcome => Ok(outcome?),
        }
    }
}

impl AsFd for Input {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
