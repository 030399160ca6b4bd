//! Stands between a running job and this process's input, output and signals.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use keiki_sandbox::{Event, Job, JobId, Outcome, Sandbox};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::{SIGKILL, SIGPIPE};

use super::report::Report;
use crate::signals::Signals;

const INPUT_CHUNK_BYTES: usize = 256 << 10;

pub(super) fn relay(
    sandbox: &mut Sandbox,
    job: &Job,
    signals: &mut Signals,
    report: &mut Report,
) -> Result<Outcome> {
    let id = sandbox.start(job)?;
    let stdin = io::stdin();
    let mut input_is_open = job.stdin;
    let (mut reader_has_gone, mut reader_has_stalled) = (false, false);
    loop {
        let input = (input_is_open && sandbox.input_room(id) > 0).then(|| stdin.as_fd());
        let others: Vec<_> = input.into_iter().chain(signals.bell()).collect();
        match sandbox.next_event(None, &others)? {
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
            None => match signals.take() {
                Some(signal) => sandbox.signal(id, signal)?,
                None if input.is_some() => input_is_open = forward_input(sandbox, id)?,
                None => {}
            },
        }
    }
}

/// Moves the input that is ready. Returns whether there may be more.
fn forward_input(sandbox: &mut Sandbox, id: JobId) -> Result<bool> {
    let stdin = io::stdin();
    if poll(
        &mut [PollFd::new(&stdin, PollFlags::IN)],
        Some(&Timespec::default()),
    ) != Ok(1)
    {
        return Ok(true);
    }
    let mut chunk = Vec::with_capacity(sandbox.input_room(id).min(INPUT_CHUNK_BYTES));
    match rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut chunk)) {
        Ok(0) | Err(Errno::BADF) => {
            sandbox.close_input(id);
            return Ok(false);
        }
        Ok(_) => drop(sandbox.write_input(id, &chunk)),
        Err(Errno::AGAIN | Errno::INTR) => {}
        Err(error) => return Err(error).context("cannot read standard input"),
    }
    Ok(true)
}
