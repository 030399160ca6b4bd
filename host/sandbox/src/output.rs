//! What comes back from a job.

use std::collections::VecDeque;

use keiki_protocol::{Exit, Failure, JobId};
use serde::Serialize;

use crate::{CellResult, ResultReader, printable};

/// One of a job's outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// Standard output.
    Stdout,
    /// Standard error.
    Stderr,
    /// A cell's [`CellResult`]s, as lines of JSON.
    Results,
}

/// Something that has happened in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A command that was to be [announced](crate::Job::announce) is running, with this id in the guest.
    Started(JobId, u32),
    /// A job has written these bytes. A character may be split between two such events.
    Output(JobId, Stream, Vec<u8>),
    /// A job has room for more input.
    InputRoom(JobId),
    /// A job has ended, after all its output.
    Finished(JobId, Outcome),
}

/// What ended a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Reason {
    /// It finished, or could not start.
    Exited,
    /// A signal killed it.
    Signal,
    /// It ran out of time.
    Timeout,
    /// It ran out of memory.
    Oom,
}

/// How a job ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What ended it.
    pub reason: Reason,
    /// As in a shell: its exit code, 128 plus a signal, 124 for a timeout, and 125 to 127 if it
    /// could not start.
    pub status: u8,
    /// Why it could not start.
    pub error: Option<String>,
    /// Whether a cell's interpreter has ended with it. The next cell gets a new one.
    pub interpreter_ended: bool,
    /// Whether a cell's interpreter had died since the cell before, so that this ran in a new one.
    pub interpreter_restarted: bool,
}

impl From<Exit> for Outcome {
    fn from(exit: Exit) -> Self {
        Self {
            reason: match exit.reason() {
                keiki_protocol::Reason::Exited => Reason::Exited,
                keiki_protocol::Reason::Signal => Reason::Signal,
                keiki_protocol::Reason::Timeout => Reason::Timeout,
                keiki_protocol::Reason::Oom => Reason::Oom,
            },
            status: exit.status(),
            error: None,
            interpreter_ended: exit.interpreter_ended,
            interpreter_restarted: exit.interpreter_restarted,
        }
    }
}

impl From<Failure> for Outcome {
    fn from(failure: Failure) -> Self {
        Self {
            reason: Reason::Exited,
            status: failure.status(),
            error: Some(printable(failure.message.as_bytes())),
            interpreter_ended: false,
            interpreter_restarted: false,
        }
    }
}

/// The beginning of a stream.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Captured {
    /// Up to [`Self::MAX_BYTES`] of it.
    pub bytes: Vec<u8>,
    /// Whether there was more.
    pub truncated: bool,
}

impl Captured {
    /// How much of a stream is kept. [`Sandbox::next_event`](crate::Sandbox::next_event) has no limit.
    pub const MAX_BYTES: usize = 16 << 20;

    /// Adds the stream's next bytes.
    pub fn push(&mut self, bytes: &[u8]) {
        let room = Self::MAX_BYTES.saturating_sub(self.bytes.len());
        self.truncated |= bytes.len() > room;
        self.bytes.extend(bytes.get(..room).unwrap_or(bytes));
    }

    /// The bytes as text, with U+FFFD for what is not UTF-8.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// Reads a [`Stream::Results`]. Lines that are cut off, or of an unknown type, are passed over.
    pub fn cell_results(&self) -> Vec<CellResult> {
        ResultReader::default().push(&self.bytes)
    }
}

/// The end of a stream, to explain a failure with.
#[derive(Clone, Default)]
pub(crate) struct Tail(VecDeque<u8>);

impl Tail {
    const MAX_BYTES: usize = 16 << 10;

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        self.0.drain(..self.0.len().saturating_sub(Self::MAX_BYTES));
    }
}

impl From<Tail> for Vec<u8> {
    fn from(tail: Tail) -> Self {
        tail.0.into()
    }
}

/// All that a job produced.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// How it ended.
    pub outcome: Outcome,
    /// Its standard output.
    pub stdout: Captured,
    /// Its standard error.
    pub stderr: Captured,
    /// A cell's results: see [`Captured::cell_results`].
    pub results: Captured,
    /// What the network policy [denied](crate::Sandbox::take_denials) meanwhile, and the rules that
    /// would admit it.
    pub denied: Vec<keiki_egress::Event>,
}

impl Output {
    /// The value of a cell's last expression, as plain text.
    pub fn value(&self) -> Option<String> {
        let results = self.results.cell_results();
        let value = results
            .iter()
            .rfind(|it| matches!(it, CellResult::Value { .. }));
        value?.text().map(str::to_owned)
    }
}

/// Gathers one job's events into its [`Output`].
#[derive(Default)]
pub(crate) struct Collector([Captured; 3]);

impl Collector {
    pub(crate) fn take(&mut self, event: Event) -> Option<Output> {
        match event {
            Event::Output(_, stream, bytes) => self.0.get_mut(stream as usize)?.push(&bytes),
            Event::InputRoom(_) | Event::Started(..) => {}
            Event::Finished(_, outcome) => {
                let [stdout, stderr, results] = std::mem::take(&mut self.0);
                return Some(Output {
                    outcome,
                    stdout,
                    stderr,
                    results,
                    denied: Vec::new(),
                });
            }
        }
        None
    }
}
