//! A monitor with Firecracker's API: a user's Firecracker binary, or `keiki-vmm`. It runs without a
//! jailer, and is set up for speed as Firecracker's documentation advises.
//!
//! It boots from a configuration file, which saves its API's round trips. Its snapshot is stored
//! beside keiki's, is mapped from the file, and is loaded and resumed by one request. Nothing here
//! polls: the API's socket is awaited with inotify, and the guest says when it has booted.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use keiki_sandbox::{Build, Machine, Peer, Snapshot};
use keiki_toolchain::{cache, fingerprint, sha256_file};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{PeerGuest, Process, absolute, new_directory, stage};
use super::{Contender, Guest};
use crate::error::Context;
use crate::sample::now;
use crate::{Error, Result, Settings};

const API: &str = "api";
/// Relative, so that each clone has its own in its working directory.
const VSOCK: &str = "vsock";
/// Firecracker binds its socket a moment before it listens.
const CONNECT_TRIES: usize = 100_000;
/// Spinning would keep it from a CPU that the two share, and count against it.
const CONNECT_PAUSE: Duration = Duration::from_micros(10);

/// A monitor's name, and its program.
pub(crate) type Monitor = (&'static str, PathBuf);

pub(crate) struct Firecracker<'a> {
    name: &'static str,
    settings: &'a Settings,
    program: PathBuf,
    kernel: PathBuf,
    /// Holds the initramfs and the configuration.
    staged: TempDir,
    /// Without one, it boots.
    snapshot: Option<PathBuf>,
    /// Spare inotify instances. Closing one takes milliseconds.
    watchers: Mutex<Vec<OwnedFd>>,
}

impl<'a> Firecracker<'a> {
    /// The keys of `more` replace those of the usual configuration.
    pub(crate) fn booting(
        settings: &'a Settings,
        (name, program): Monitor,
        machine: &Machine,
        more: &Value,
    ) -> Result<Self> {
        let files = settings.template.boot_files(machine)?;
        let (staged, initramfs) = stage(&files.initramfs)?;
        let kernel = absolute(&files.kernel)?;
        let mut config = json!({
            "boot-source": {"kernel_image_path": kernel, "initrd_path": initramfs, "boot_args": files.command_line},
            "machine-config": size(machine, false),
            "drives": [],
            "pmem": [{"id": "root", "path_on_host": settings.flat_image, "read_only": true}],
            "vsock": {"guest_cid": 3, "uds_path": VSOCK},
        });
        if let Some((usual, more)) = config.as_object_mut().zip(more.as_object()) {
            usual.extend(more.clone());
        }
        fs::write(staged.path().join("config"), config.to_string())
            .cannot("write Firecracker's configuration")?;
        Ok(Self {
            name,
            settings,
            program: absolute(&program)?,
            kernel,
            staged,
            snapshot: None,
            watchers: Mutex::default(),
        })
    }

    /// Makes the monitor's counterpart of keiki's `warm` snapshot, unless that has been done.
    pub(crate) fn cloning(
        settings: &'a Settings,
        monitor: Monitor,
        warm: &Snapshot,
        build: &Build<'_>,
    ) -> Result<Self> {
        let tracked = json!({"machine-config": size(&settings.machine, true)});
        let mut this = Self::booting(settings, monitor, &settings.machine, &tracked)?;
        // With keiki's name in front, it is removed when that is.
        let ours = warm.directory().file_name().unwrap_or_default().display();
        let name = format!(
            "{ours}-{}-{}",
            this.name,
            fingerprint([&*sha256_file(&this.program)?])
        );
        let store = warm.directory().parent().unwrap_or(settings.home.path());
        this.snapshot = Some(cache::get_or_build(store, &name, build, |shop| {
            build.step(&format!("warming the template under {}", this.name));
            let mut guest = this.boot(&["--api-sock", API])?;
            guest.peer.warm()?;
            let api =
                UnixStream::connect(guest.process.path(API)).cannot("reach Firecracker's API")?;
            // A machine's first such snapshot is whole, and leaves out the pages never touched.
            this.pause_and_save(&api, &shop.output)
        })?);
        Ok(this)
    }

    /// A guest whose changes can be saved.
    pub(crate) fn start_tracking(&self) -> Result<PeerGuest<'a>> {
        match &self.snapshot {
            Some(snapshot) => self.restore(snapshot, true),
            None => self.boot(&["--api-sock", API]),
        }
    }

    /// Takes a diff snapshot and lets the guest go on. Returns how long it stood still.
    pub(crate) fn save_changes(&self, guest: &PeerGuest<'_>) -> Result<Duration> {
        let api = UnixStream::connect(guest.process.path(API)).cannot("reach Firecracker's API")?;
        let began = now();
        self.pause_and_save(&api, &guest.process.path(""))?;
        request(self.name, &api, "PATCH /vm", &json!({"state": "Resumed"}))?;
        Ok(now() - began)
    }

    fn pause_and_save(&self, api: &UnixStream, directory: &Path) -> Result<()> {
        request(self.name, api, "PATCH /vm", &json!({"state": "Paused"}))?;
        let (state, memory) = (directory.join("state"), directory.join("memory"));
        let body =
            json!({"snapshot_type": "Diff", "snapshot_path": state, "mem_file_path": memory});
        request(self.name, api, "PUT /snapshot/create", &body)
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .args(["--level", "Error"])
            .args(arguments);
        command
    }

    fn boot(&self, arguments: &[&str]) -> Result<PeerGuest<'a>> {
        let directory = new_directory()?;
        let ready = UnixListener::bind(
            directory
                .path()
                .join(format!("{VSOCK}_{}", Peer::READY_PORT)),
        )
        .cannot("listen for Firecracker's guest")?;
        let mut command = self.command(arguments);
        command
            .arg("--config-file")
            .arg(self.staged.path().join("config"));
        let process = Process::spawn(self.name, &mut command, directory)?;
        process.wait_for(&ready)?;
        self.greet(process, Vec::new())
    }

    fn restore(&self, snapshot: &Path, tracks_changes: bool) -> Result<PeerGuest<'a>> {
        let spare = self
            .watchers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .pop();
        let watcher = spare
            .map_or_else(|| inotify::init(CreateFlags::CLOEXEC), Ok)
            .cannot("use inotify")?;
        let directory = new_directory()?;
        let watch = inotify::add_watch(&watcher, directory.path(), WatchFlags::CREATE)
            .cannot("use inotify")?;
        let process = Process::spawn(
            self.name,
            &mut self.command(&["--api-sock", API]),
            directory,
        )?;
        while !process.path(API).exists() {
            process.wait_for(&watcher)?;
            rustix::io::read(&watcher, &mut [0; 1024]).cannot("use inotify")?;
        }
        inotify::remove_watch(&watcher, watch).cannot("use inotify")?;
        self.watchers
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(watcher);
        let connect = |_| {
            UnixStream::connect(process.path(API))
                .inspect_err(|_| std::thread::sleep(CONNECT_PAUSE))
                .ok()
        };
        let api = (0..CONNECT_TRIES)
            .find_map(connect)
            .ok_or_else(|| process.failure("has no API"))?;
        let started = ("start", now());

        let memory = json!({"backend_type": "File", "backend_path": snapshot.join("memory")});
        let body = json!({
            "snapshot_path": snapshot.join("state"),
            "mem_backend": memory,
            "track_dirty_pages": tracks_changes,
            "resume_vm": true,
        });
        request(self.name, &api, "PUT /snapshot/load", &body)?;
        self.greet(process, vec![started, ("load", now())])
    }

    fn greet(&self, process: Process, marks: Vec<crate::sample::Mark>) -> Result<PeerGuest<'a>> {
        Ok(PeerGuest {
            peer: Peer::new(&self.settings.template, dial(&process, Peer::PORT)?)?,
            process,
            dial: Box::new(dial),
            marks,
            server: None,
        })
    }
}

impl Contender for Firecracker<'_> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn start(&self) -> Result<Box<dyn Guest + '_>> {
        Ok(Box::new(match &self.snapshot {
            Some(snapshot) => self.restore(snapshot, false)?,
            None => self.boot(&["--no-api"])?,
        }))
    }

    fn files(&self) -> PathBuf {
        self.snapshot.as_ref().unwrap_or(&self.kernel).clone()
    }
}

fn size(machine: &Machine, will_be_saved: bool) -> Value {
    json!({"vcpu_count": machine.cpus, "mem_size_mib": machine.memory_bytes >> 20, "track_dirty_pages": will_be_saved})
}

fn dial(process: &Process, port: u32) -> Result<UnixStream> {
    let mut stream =
        UnixStream::connect(process.path(VSOCK)).cannot("reach Firecracker's vsock")?;
    stream
        .write_all(format!("CONNECT {port}\n").as_bytes())
        .cannot("reach Firecracker's vsock")?;
    process.wait_for(&stream)?;
    // The guest says nothing until it is spoken to, so this reads only the acknowledgement.
    let mut answer = [0; 32];
    match stream.read(&mut answer) {
        Ok(_) if answer.starts_with(b"OK ") => Ok(stream),
        _ => Err(process.failure("refused a connection to its guest")),
    }
}

/// Makes one call that should be answered with no content.
fn request(monitor: &'static str, mut api: &UnixStream, call: &str, body: &Value) -> Result<()> {
    let body = body.to_string();
    let message = format!(
        "{call} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    api.write_all(message.as_bytes())
        .cannot("call Firecracker's API")?;
    let mut reader = BufReader::new(api);
    let answer = reader.fill_buf().cannot("call Firecracker's API")?;
    if answer.starts_with(b"HTTP/1.1 204") {
        return Ok(());
    }
    Err(Error::Peer {
        monitor,
        problem: format!("refused {call}: {}", keiki_sandbox::printable(answer)),
    })
}
