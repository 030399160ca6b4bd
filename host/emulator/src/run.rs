//! One run of a program, from QEMU's start to the last byte of output.
//!
//! Each source of news has a thread that blocks on it and posts [`Event`]s, so that [`Run::follow`]
//! can tell the story in order. The threads end when QEMU does.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use keiki_emulator_agent::control::{self, Launch, Order, Report, Signal, Terminals};
use keiki_emulator_agent::tunnel::{Finisher, Tunnel};
use keiki_emulator_agent::{file_identity, relay};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::input::InputRelay;
use crate::qemu::{Boot, Qemu};
use crate::signals::{Catcher, spawn};
use crate::{Clock, Command, Error, console, window_size};

/// A boot takes seconds; this is for one that hangs.
const BOOT_TIME_LIMIT: Duration = Duration::from_secs(300);

/// QEMU can overlook an interrupt that is raised just as a guest is entered or left, since it then
/// rewrites its pending requests without their lock. The next interrupt brings it to light, but
/// none follows a one-shot timer's, and the emulated host would sleep for good. So we cause some.
const NUDGE_PERIOD: Duration = Duration::from_millis(250);

/// How long a client may read nothing once the program has ended. What it has yet to read is in
/// the emulated host, which cannot stay for ever.
const CLIENT_PATIENCE: Duration = Duration::from_secs(10);

enum Event {
    Report(Report),
    Signal(Signal),
    /// Standard output or standard error is complete.
    Drained(io::Result<()>),
    /// The tunnel has ended.
    Carried(io::Result<()>),
    /// Nothing has happened for a [`NUDGE_PERIOD`].
    Quiet,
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
    Run::start(boot, command, &post)?.follow(command, &events)
}

struct Run {
    /// It is dropped first, since the carrier ends only when QEMU has.
    qemu: Qemu,
    control: UnixStream,
    stdin: Arc<UnixStream>,
    console: JoinHandle<String>,
    carrier: Option<Carrier>,
}

impl Run {
    fn start(boot: &Boot, command: &Command, post: &Sender<Event>) -> Result<Self, Error> {
        let start = || {
            let (qemu, ports) = Qemu::start(boot, command)?;
            relay_reports(ports.control.try_clone()?, post.clone())?;
            relay_output(ports.stdout, io::stdout(), post.clone())?;
            relay_output(ports.stderr, io::stderr(), post.clone())?;
            let run = Self {
                qemu,
                control: ports.control,
                stdin: Arc::new(ports.stdin),
                console: spawn(move || console::last_lines(ports.console))?,
                carrier: None,
            };
            Ok((run, ports.tunnel))
        };
        let (mut run, tunnel) = start().map_err(Error::Qemu)?;
        let carrier = tunnel.map(|port| Carrier::start(port, command, post.clone()));
        run.carrier = carrier.transpose().map_err(Error::Connections)?;
        Ok(run)
    }

    fn follow(mut self, command: &Command, events: &Receiver<Event>) -> Result<ExitStatus, Error> {
        let (mut launched, mut started) = (false, false);
        let mut input = None;
        let mut ending = None;
        let mut outputs = Vec::new();
        // A message that cannot be sent means that QEMU has died, which `Lost` is about to say.
        loop {
            let (patience, silence) = match (started, command.clock) {
                (false, _) => (BOOT_TIME_LIMIT, Event::Lost),
                (true, Clock::Ordinary) => (NUDGE_PERIOD, Event::Quiet),
                // Its timers fire on the processor's own thread, and a nudge would be counted.
                (true, Clock::Instructions) => (Duration::MAX, Event::Lost),
            };
            match events.recv_timeout(patience).unwrap_or(silence) {
                Event::Report(Report::Ready) => {
                    launched = true;
                    drop(control::send(&self.control, &launch(command)?));
                }
                Event::Report(Report::Started) => {
                    started = true;
                    if command.stdin {
                        input = Some(InputRelay::start(self.stdin.clone()).map_err(Error::Qemu)?);
                    }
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
                    // What is typed from now on is for whoever comes next.
                    drop(input.take());
                    if let Some(carrier) = &self.carrier {
                        carrier.finisher.finish();
                    }
                }
                Event::Signal(signal) if signal.number == libc::SIGWINCH => {
                    // The launch itself has the sizes of its moment.
                    if launched && ending.is_none() {
                        self.order(Order::Resize(terminals(command)));
                        self.order(Order::Signal(signal));
                    }
                }
                Event::Signal(signal) if started && ending.is_none() => {
                    self.order(Order::Signal(signal));
                }
                Event::Signal(signal) => return Ok(ExitStatus::from_raw(signal.number)),
                Event::Drained(outcome) => outputs.push(outcome),
                Event::Carried(outcome) => {
                    outcome.map_err(Error::Connections)?;
                    self.carrier = None;
                }
                Event::Quiet => self.nudge(),
                Event::Lost => {
                    drop(input.take());
                    self.qemu.stop();
                    ending = Some(Ending::Lost);
                }
            }
            // Even after a crash, the output that got out is passed on.
            match (ending, outputs.as_slice()) {
                (Some(Ending::Lost), [_, _]) => return Err(self.post_mortem(started)),
                (Some(Ending::Status(status)), [_, _]) if self.carrier.is_none() => {
                    let delivered: io::Result<()> = outputs.into_iter().collect();
                    return delivered.map(|()| status).map_err(Error::Output);
                }
                _ => {}
            }
        }
    }

    fn order(&self, order: Order) {
        drop(control::send(&self.control, &order));
    }

    /// A host that has stopped reading gets no more, so that they never fill the port and block us.
    fn nudge(&self) {
        let mut port = [PollFd::new(&self.control, PollFlags::OUT)];
        if poll(&mut port, Some(&Timespec::default())) == Ok(1) {
            self.order(Order::Nudge);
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

/// The thread of the tunnel. It is waited for, so that nothing accepts once the run is over.
struct Carrier {
    finisher: Finisher,
    thread: Option<JoinHandle<()>>,
}

impl Carrier {
    fn start(port: UnixStream, command: &Command, post: Sender<Event>) -> io::Result<Self> {
        let tunnel = Tunnel::new(port.into(), command.listeners.clone(), Vec::new())?
            .with_errands(command.outside);
        let finisher = tunnel.finisher();
        let carry = move || drop(post.send(Event::Carried(tunnel.run(CLIENT_PATIENCE))));
        let thread = Some(spawn(carry)?);
        Ok(Self { finisher, thread })
    }
}

impl Drop for Carrier {
    fn drop(&mut self) {
        self.thread.take().map(JoinHandle::join);
    }
}

fn launch(command: &Command) -> Result<Launch, Error> {
    let addresses = command.listeners.iter().map(|it| it.local_addr());
    Ok(Launch {
        program: command.program.clone().into(),
        args: command.args.clone(),
        env: command.env.clone(),
        directory: command.directory.clone().into(),
        umask: umask().unwrap_or(0o022),
        writable: command.writable.iter().map(Into::into).collect(),
        listeners: addresses
            .collect::<Result<_, _>>()
            .map_err(Error::Connections)?,
        errands: command.outside.is_some(),
        stdin: command.stdin,
        terminals: terminals(command),
        merge_outputs: file_identity(io::stdout()).ok() == file_identity(io::stderr()).ok(),
        now: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    })
}

fn terminals(command: &Command) -> Terminals {
    [
        window_size(io::stdin()).filter(|_| command.stdin),
        window_size(io::stdout()),
        window_size(io::stderr()),
    ]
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
