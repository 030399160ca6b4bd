//! Work for which init runs its own program again, as another process.
//!
//! That process has the caller's rights, may block, and streams, freezes and dies as any job does.
//! So the image needs no shell, and init's loop never waits for a file.

mod carrier;
mod details;
mod export;
mod files;
mod forward;
mod unpack;
mod watch;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};

use keiki_protocol::{Exec, Failure, FileJob, Message};
use rustix::process::Pid;

use crate::account::Account;
use crate::cgroup;
use crate::command::Command;
use crate::error::Context;

const PROGRAM: &str = "/proc/self/exe";
const FILES: &str = "files";
pub(crate) const FORWARD: &str = "forward";
pub(crate) const CARRY: &str = "carry";
const NOBODY: &str = "65534:65534";
const COPY_BYTES: usize = 64 << 10;

pub(crate) fn for_files(job: &FileJob) -> Exec {
    // An argument cannot hold a NUL, so each byte becomes a character above it.
    let lift = |byte: u8| char::from_u32(u32::from(byte) + 1);
    let argument = String::from_iter(job.encode_to_vec().into_iter().filter_map(lift));
    let is_absolute = |path: &[u8]| path.starts_with(b"/");
    let needs_directory = !is_absolute(&job.path) || !(job.to.is_empty() || is_absolute(&job.to));
    Exec {
        argv: [PROGRAM, FILES, &argument].map(Vec::from).into(),
        directory: if needs_directory {
            job.directory.clone()
        } else {
            "/".into()
        },
        ..Exec::default()
    }
}

/// Starts a tool that is no job. It needs no rights and runs no user's code, so it stays in init's
/// cgroup and is reaped as an orphan.
pub(crate) fn start_service(tool: &str, descriptors: &[BorrowedFd<'_>]) -> Result<Pid, Failure> {
    let exec = Exec {
        argv: [PROGRAM, tool].map(Vec::from).into(),
        directory: "/".into(),
        ..Exec::default()
    };
    let cgroup = File::open(cgroup::ROOT).or_fail("open init's cgroup")?;
    Command::new(&exec, Account::find(NOBODY)?, Vec::new())?.spawn(descriptors, cgroup.as_fd())
}

/// Does what the arguments ask, if they name a tool, and returns 0 or an `errno`.
pub(crate) fn main() -> Option<i32> {
    let mut arguments = std::env::args_os().skip(1).flat_map(|it| it.into_string());
    let done = match &*arguments.next()? {
        CARRY => carrier::main(),
        FORWARD => forward::main(),
        FILES => {
            let lower = |character: char| u8::try_from(u32::from(character) - 1).ok();
            let bytes: Option<Vec<u8>> = arguments.next()?.chars().map(lower).collect();
            files::main(&FileJob::decode(&*bytes?).ok()?)
        }
        _ => return None,
    };
    Some(done.map_or_else(|error| explain(&error), |()| 0))
}

/// An error that its number does not describe is written out.
fn explain(error: &io::Error) -> i32 {
    error.raw_os_error().unwrap_or_else(|| {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
        let text = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
        let _ = io::stderr().write_all(text.as_bytes());
        libc::EIO
    })
}

/// A standard stream without the library's buffer, which looks for lines.
fn unbuffered(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Hands on each piece as it comes. `io::copy` would splice, which not every file allows.
fn copy(mut from: impl io::Read, mut to: impl Write) -> io::Result<()> {
    let mut buffer = vec![0; COPY_BYTES];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(buffer.split_at(count).0)?,
        }
    }
}
