//! The host's side of the control connection: frames, credit and deadlines.
//!
//! Nothing that the guest says is believed. What it sends is bounded by the credit that it was
//! given, and no wait for it is endless unless the caller has asked for one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use keiki_protocol::{
    Credit, Decoder, INTERRUPT_TIME, JobId, Listing, MAX_DATA_BYTES, Request, WINDOW_BYTES,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};

use crate::{Captured, Context, Event, Stream};

const WINDOW: usize = WINDOW_BYTES as usize;
/// Credit is granted once the caller has taken this much of a stream.
const CREDIT_BYTES: usize = WINDOW / 4;
/// How long the host listens for a guest to report a timeout before it ends the machine itself.
const GRACE: Duration = Duration::from_secs(5);
/// And how much output it takes meanwhile: more than a guest can hold back for a job that has ended.
const GRACE_BYTES: usize = Captured::MAX_BYTES + 8 * WINDOW;
/// What a cell is given beyond its timeout when the interpreter must first be started again.
const RESTART_TIME: Duration = Duration::from_secs(120);
/// The most events that wait for the caller. Credit bounds their bytes, but not their number.
const MAX_QUEUED_EVENTS: u64 = 1 << 20;

/// Why a connection is of no more use.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Broken {
    Closed,
    /// The guest did what this says.
    Protocol(String),
}

/// An answer that concerns no job.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    Welcome,
    Frozen(Vec<u32>),
    Pong,
    Listing(Listing),
    /// Why the workspace could not be arranged, or the network opened.
    Declined(String),
}

/// A job's use of an interpreter.
pub(crate) struct Turn {
    pub(crate) context: Context,
    pub(crate) user: String,
    /// Whether the interpreter is spent afterwards.
    pub(crate) is_last: bool,
}

/// Who takes a job's events.
#[derive(Clone, Copy, PartialEq)]
enum Audience {
    Anyone,
    /// Only one who asks for that job's.
    Owner,
    Nobody,
}

struct JobState {
    turn: Option<Turn>,
    /// The caller has yet to take the event that says so.
    has_ended: bool,
    /// Whether the guest has said so, which counts only once.
    has_started: bool,
    timeout: Option<Duration>,
    /// When the guest should end the job. A cell has none until those before it have ended.
    deadline: Option<Instant>,
    /// What is left of [`GRACE`]. Only time spent listening counts, so that a slow caller does not
    /// turn a job that finished in time into one that did not.
    grace: Duration,
    late_bytes: usize,
    input_room: usize,
    /// For each [`Stream`], the bytes received and those taken by the caller since the last credit.
    flows: [(usize, usize); 3],
    /// Those that wait for the caller, each with its number among all jobs' events.
    events: VecDeque<(u64, Event)>,
    /// Whether an [`Event::InputRoom`] is among them.
    has_room_event: bool,
    audience: Audience,
}

pub(crate) struct Session {
    stream: UnixStream,
    decoder: Decoder,
    outbox: VecDeque<u8>,
    /// How much of the outbox must be sent before no credit is left in it. No more is granted
    /// meanwhile, or a guest that spends credit without reading it could make the outbox grow.
    until_credited: usize,
    /// The streams that are owed credit.
    owed: Vec<(JobId, Stream)>,
    jobs: BTreeMap<JobId, JobState>,
    /// How many events there have been, and how many of them the caller has taken.
    arrived: u64,
    delivered: u64,
    pub(crate) answer: Option<Answer>,
    /// How many have not been answered.
    pings: usize,
    /// The interpreters that are known to be running, and as whom.
    pub(crate) interpreters: BTreeMap<Context, String>,
    /// The cells that were detached or inherited, and may still be keeping their contexts busy.
    pub(crate) earlier_cells: BTreeMap<u32, Context>,
}

impl Session {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            decoder: Decoder::new(),
            outbox: VecDeque::new(),
            until_credited: 0,
            owed: Vec::new(),
            jobs: BTreeMap::new(),
            arrived: 0,
            delivered: 0,
            answer: None,
            pings: 0,
            interpreters: BTreeMap::new(),
            earlier_cells: BTreeMap::new(),
        }
    }

    /// Adds a frame to those that the next [`flush`](Self::flush) sends in one write.
    pub(crate) fn queue(&mut self, request: &Request<'_>) -> Result<(), keiki_protocol::Error> {
        let mut frame = Vec::new();
        request.encode(&mut frame)?;
        self.outbox.extend(frame);
        self.pings += usize::from(*request == Request::Ping);
        Ok(())
    }

    /// Queues a frame that is too small to be refused.
    pub(crate) fn tell(&mut self, request: &Request<'_>) {
        let _ = self.queue(request);
    }

    /// Sends what the socket takes. A closed one shows when it is read.
    pub(crate) fn flush(&mut self) {
        loop {
            if self.until_credited == 0 {
                self.grant_credit();
            }
            let (front @ [_, ..], _) = self.outbox.as_slices() else {
                return;
            };
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let gone = match send(&self.stream, front, flags) {
                Ok(sent) => sent,
                Err(Errno::AGAIN) => return,
                Err(_) => self.outbox.len(),
            };
            let was_full = self.outbox.len() >= WINDOW;
            self.outbox.drain(..gone);
            if was_full && self.outbox.len() < WINDOW {
                // Jobs with credit may have been refused input for want of room here.
                let ids = Vec::from_iter(self.jobs.keys().copied());
                ids.into_iter().for_each(|id| self.announce_room(id));
            }
            self.until_credited = self.until_credited.saturating_sub(gone);
        }
    }

    /// Expects frames about the job `id`.
    pub(crate) fn track(&mut self, id: JobId, turn: Option<Turn>, timeout: Option<Duration>) {
        let state = JobState {
            turn,
            has_ended: false,
            has_started: false,
            timeout,
            deadline: None,
            grace: GRACE,
            late_bytes: 0,
            input_room: WINDOW,
            flows: Default::default(),
            events: VecDeque::new(),
            has_room_event: false,
            audience: Audience::Anyone,
        };
        self.jobs.insert(id, state);
        self.start_clocks();
    }

    pub(crate) fn is_tracking(&self, id: JobId) -> bool {
        self.jobs.contains_key(&id)
    }

    /// Every cell that may not have ended, with its context.
    pub(crate) fn cells(&self) -> BTreeMap<u32, Context> {
        let tracked = (self.jobs.iter())
            .filter_map(|(id, job)| Some((id.0, job.turn.as_ref()?.context.clone())));
        self.earlier_cells
            .clone()
            .into_iter()
            .chain(tracked)
            .collect()
    }

    /// Keeps a job's events from those who ask for any job's.
    pub(crate) fn set_private(&mut self, id: JobId, is_private: bool) {
        if let Some(job) = self
            .jobs
            .get_mut(&id)
            .filter(|it| it.audience != Audience::Nobody)
        {
            job.audience = if is_private {
                Audience::Owner
            } else {
                Audience::Anyone
            };
        }
    }

    /// Expects no more frames about a job, and returns the events that are left.
    pub(crate) fn untrack(&mut self, id: JobId) -> Vec<Event> {
        let Some(JobState { events, turn, .. }) = self.jobs.remove(&id) else {
            return Vec::new();
        };
        self.earlier_cells.extend(turn.map(|it| (id.0, it.context)));
        self.delivered += events.len() as u64;
        self.owed.retain(|it| it.0 != id);
        events.into_iter().map(|it| it.1).collect()
    }

    /// Drops a job's events from now on. Returns whether it is still running.
    pub(crate) fn abandon(&mut self, id: JobId) -> bool {
        match self.running(id) {
            Ok(job) => job.audience = Audience::Nobody,
            Err(_) => _ = self.untrack(id),
        }
        self.is_tracking(id)
    }

    fn start_clocks(&mut self) {
        let mut busy = BTreeSet::from_iter(self.earlier_cells.values().cloned());
        for job in self.jobs.values_mut().filter(|job| !job.has_ended) {
            let delay = match &job.turn {
                Some(turn) if !busy.insert(turn.context.clone()) => continue,
                Some(turn) if self.interpreters.get(&turn.context) != Some(&turn.user) => {
                    RESTART_TIME
                }
                Some(turn) if !turn.is_last => INTERRUPT_TIME,
                _ => Duration::ZERO,
            };
            if job.deadline.is_none() {
                job.deadline = (job.timeout).and_then(|t| (Instant::now() + delay).checked_add(t));
            }
        }
    }

    /// Gives every job back the time for which the machine stood still.
    pub(crate) fn extend_deadlines(&mut self, by: Duration) {
        for job in self.jobs.values_mut() {
            job.deadline = job.deadline.and_then(|deadline| deadline.checked_add(by));
        }
    }

    /// A job whose timeout the guest has failed to enforce.
    pub(crate) fn overdue(&self) -> Option<JobId> {
        let is_overdue = |job: &JobState| {
            !job.has_ended && (job.grace.is_zero() || job.late_bytes > GRACE_BYTES)
        };
        self.jobs
            .iter()
            .find(|(_, job)| is_overdue(job))
            .map(|(id, _)| *id)
    }

    pub(crate) fn input_room(&self, id: JobId) -> usize {
        let room = self.jobs.get(&id).map_or(0, |job| job.input_room);
        room.min(WINDOW.saturating_sub(self.outbox.len()))
    }

    /// Queues as much of `bytes` as the job has room for.
    pub(crate) fn write_input(&mut self, id: JobId, bytes: &[u8]) -> usize {
        let (bytes, _) = bytes.split_at(bytes.len().min(self.input_room(id)));
        if let Some(job) = self.jobs.get_mut(&id) {
            job.input_room -= bytes.len();
        }
        for chunk in bytes.chunks(MAX_DATA_BYTES) {
            self.tell(&Request::Stdin(id, chunk));
        }
        bytes.len()
    }

    /// The oldest event that has arrived, for the job `only` or for any.
    pub(crate) fn take_event(&mut self, only: Option<JobId>) -> Option<Event> {
        let oldest = |(id, job): (&JobId, &JobState)| {
            let (number, _) = job
                .events
                .front()
                .filter(|_| job.audience == Audience::Anyone)?;
            Some((*number, *id))
        };
        let id = only.or_else(|| Some(self.jobs.iter().filter_map(oldest).min()?.1))?;
        let job = self.jobs.get_mut(&id)?;
        let (_, event) = job.events.pop_front()?;
        self.delivered += 1;
        match &event {
            Event::Output(_, stream, bytes) => self.consumed(id, *stream, bytes.len()),
            Event::Finished(..) => drop(self.jobs.remove(&id)),
            Event::InputRoom(_) => job.has_room_event = false,
            Event::Started(..) => {}
        }
        Some(event)
    }

    fn flow(&mut self, id: JobId, stream: Stream) -> Option<&mut (usize, usize)> {
        self.jobs.get_mut(&id)?.flows.get_mut(stream as usize)
    }

    fn consumed(&mut self, id: JobId, stream: Stream, len: usize) {
        let Some((_, taken)) = self.flow(id, stream) else {
            return;
        };
        let before = std::mem::replace(taken, *taken + len);
        if before < CREDIT_BYTES && *taken >= CREDIT_BYTES {
            self.owed.push((id, stream));
            self.flush();
        }
    }

    fn grant_credit(&mut self) {
        while let Some((id, stream)) = self.owed.pop() {
            let Some((received, taken)) = self.flow(id, stream) else {
                continue;
            };
            let bytes = std::mem::take(taken);
            *received -= bytes;
            let stream = match stream {
                Stream::Stdout => keiki_protocol::Stream::Stdout,
                Stream::Stderr => keiki_protocol::Stream::Stderr,
                Stream::Results => keiki_protocol::Stream::Results,
            };
            self.tell(&Request::Credit(id, Credit::new(stream, bytes as u32)));
            self.until_credited = self.outbox.len();
        }
    }

    /// Waits for the guest once, until `limit` or a job's deadline, and takes in what it has sent.
    /// Returns whether one of the caller's `others` has become readable.
    pub(crate) fn exchange(
        &mut self,
        limit: Option<Instant>,
        others: &[BorrowedFd<'_>],
    ) -> Result<bool, Broken> {
        self.flush();
        let began = Instant::now();
        // The end of a job that is held back waits behind its output, which is no fault of the guest's.
        let is_heard = |job: &JobState| job.audience != Audience::Owner || job.events.is_empty();
        let running = self
            .jobs
            .values()
            .filter(|job| !job.has_ended && is_heard(job));
        let last_moments =
            running.filter_map(|job| job.deadline?.max(began).checked_add(job.grace));
        let wait = last_moments
            .chain(limit)
            .min()
            .map(|end| end.saturating_duration_since(began));

        let mut interest = PollFlags::IN;
        interest.set(PollFlags::OUT, !self.outbox.is_empty());
        let mut watched = vec![PollFd::from_borrowed_fd(self.stream.as_fd(), interest)];
        watched.extend(
            others
                .iter()
                .map(|fd| PollFd::from_borrowed_fd(*fd, PollFlags::IN)),
        );
        // After a signal, the caller looks at its flags and comes back.
        let _ = poll(
            &mut watched,
            wait.and_then(|wait| wait.try_into().ok()).as_ref(),
        );
        let mut ready = watched.iter().map(|fd| !fd.revents().is_empty());
        let (heard, woken) = (ready.next() == Some(true), ready.any(|ready| ready));

        for job in self.jobs.values_mut().filter(|job| is_heard(job)) {
            if let Some(deadline) = job.deadline {
                job.grace = job.grace.saturating_sub(deadline.max(began).elapsed());
            }
        }
        let received = if heard { self.receive() } else { Ok(()) };
        received.map(|()| woken)
    }
}

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod intake;
#[cfg(test)]
mod tests;
