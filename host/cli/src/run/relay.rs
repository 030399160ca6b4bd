//! Stands between a running job and this process's input, output, signals and ports.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use keiki_audit::Digest;
use keiki_sandbox::{Event, JobId, Outcome, Sandbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGHUP, SIGKILL, SIGPIPE};

use super::policy_file::PolicyFile;
use super::ports::Ports;
use super::report::Report;
use crate::signals::Signals;
use crate::terminal::{self, Raw, Resizes};
use crate::trail::Trail;

const INPUT_CHUNK_BYTES: usize = 256 << 10;

/// A job that has been started or attached to.
pub(super) struct Running<'a> {
    pub(super) id: JobId,
    pub(super) has_input: bool,
    pub(super) has_terminal: bool,
    pub(super) ports: Option<&'a Ports>,
    pub(super) policy_file: Option<(PolicyFile<'a>, &'a Trail)>,
}

pub(super) fn relay(
    sandbox: &mut Sandbox,
    job: Running<'_>,
    signals: &mut Signals,
    report: &mut Report,
) -> Result<Outcome> {
    let Running {
        id,
        has_terminal,
        ports,
        mut policy_file,
        ..
    } = job;
    let (stdin, mut input_is_open) = (io::stdin(), job.has_input);
    let _raw = (has_terminal && input_is_open).then(Raw::enter);
    let resizes = has_terminal.then(Resizes::catch).transpose()?;
    if has_terminal {
        sandbox.resize(id, terminal::size());
    }
    let (mut reader_has_gone, mut reader_has_stalled) = (false, false);
    loop {
        let input = (input_is_open && sandbox.input_room(id) > 0).then(|| stdin.as_fd());
        let mut others = Vec::from_iter(input.into_iter().chain(signals.bell()));
        others.extend(
            resizes
                .iter()
                .map(AsFd::as_fd)
                .chain(ports.into_iter().flat_map(Ports::descriptors)),
        );
        policy_file
            .iter_mut()
            .for_each(|(it, trail)| it.look(sandbox, trail));
        match sandbox.next_event(policy_file.as_ref().map(|it| it.0.next_look), &others)? {
            Some(Event::Finished(_, mut outcome)) => {
                if reader_has_gone {
                    outcome.status = 128 + SIGPIPE as u8;
                }
                // Output has been lost, so a job that outlived the signal must not seem to succeed.
                if let Some(status) = signals.status().filter(|_| reader_has_stalled) {
                    outcome.status = status;
                }
                return Ok(outcome);
            }
            Some(Event::Output(_, stream, bytes)) if !reader_has_gone && !reader_has_stalled => {
                match report.output(stream, &bytes, signals) {
                    // As in `keiki run -- yes | head`: the job ends as if SIGPIPE had killed it.
                    Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                        reader_has_gone = true;
                        sandbox.signal(id, SIGKILL)?;
                    }
                    Err(error) if error.kind() == ErrorKind::TimedOut => reader_has_stalled = true,
                    written => written.context("cannot write the job's output")?,
                }
            }
            Some(_) => {}
            None => {
                if let Some(signal) = signals.take() {
                    // A shell on a terminal ignores all the others.
                    sandbox.signal(id, if has_terminal { SIGHUP } else { signal })?;
                }
                if let Some(size) = resizes.as_ref().and_then(Resizes::take) {
                    sandbox.resize(id, size);
                }
                ports.inspect(|it| it.accept(sandbox));
                if input.is_some() {
                    input_is_open = forward_input(sandbox, id, &mut report.digests.stdin)?;
                }
            }
        }
    }
}

/// Moves the input that is ready. Returns whether there may be more.
fn forward_input(sandbox: &mut Sandbox, id: JobId, digest: &mut Digest) -> Result<bool> {
    let stdin = io::stdin();
    if poll(
        &mut [PollFd::new(&stdin, PollFlags::IN)],
        Some(&Timespec::default()),
    ) != Ok(1)
    {
        return Ok(true);
    }
    let room @ 1.. = sandbox.input_room(id).min(INPUT_CHUNK_BYTES) else {
        return Ok(true);
    };
    let mut chunk = Vec::with_capacity(room);
    match rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut chunk)) {
        Ok(0) | Err(Errno::BADF | Errno::IO) => {
            sandbox.close_input(id);
            return Ok(false);
        }
        Ok(_) => digest.update(chunk.split_at(sandbox.write_input(id, &chunk)).0),
        Err(Errno::AGAIN | Errno::INTR) => {}
        Err(error) => return Err(error).context("cannot read standard input"),
    }
    Ok(true)
}
