//! A job as the host sees it: streams with credit, and then exactly one end.

use std::collections::BTreeMap;

use keiki_protocol::{
    Credit, Event, Exit, Failure, JobId, MAX_DATA_BYTES, Program, Stream, WINDOW_BYTES,
};

use crate::connection::Connection;
use crate::input::Input;
use crate::outbox::Backlog;
use crate::poller::Poller;

/// How much of each stream is kept for a job in the background.
const TAIL_BYTES: usize = 256 << 10;

/// Every job whose end the host has not been told.
pub(crate) type Jobs = BTreeMap<JobId, Box<Job>>;

/// A stream from a job to the host.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Stdout,
    Stderr,
    Results,
}

impl Output {
    const ALL: [Self; 3] = [Self::Stdout, Self::Stderr, Self::Results];

    fn event(self, job: JobId, data: &[u8]) -> Event<'_> {
        match self {
            Self::Stdout => Event::Stdout(job, data),
            Self::Stderr => Event::Stderr(job, data),
            Self::Results => Event::Results(job, data),
        }
    }
}

#[derive(Default)]
struct Flow {
    credit: usize,
    /// Output that could not stay in its pipe to wait for credit.
    held: Backlog,
}

pub(crate) struct Job {
    id: JobId,
    is_attached: bool,
    /// Detached on purpose, it never waits for a reader: its older output is dropped instead.
    is_background: bool,
    /// What a listing says of it, if it is a program.
    pub(crate) program: Option<Program>,
    /// A killed job's end does not wait for credit.
    is_killed: bool,
    flows: [Flow; 3],
    pub(crate) input: Input,
    end: Option<Result<Exit, Failure>>,
}

impl Job {
    pub(crate) fn new(id: JobId) -> Self {
        let mut job = Self {
            id,
            is_attached: false,
            is_background: false,
            program: None,
            is_killed: false,
            flows: Default::default(),
            input: Input::default(),
            end: None,
        };
        job.attach();
        job
    }

    pub(crate) fn attach(&mut self) {
        (self.is_attached, self.is_background) = (true, false);
        self.input.reset_credit();
        self.flows
            .iter_mut()
            .for_each(|flow| flow.credit = WINDOW_BYTES as usize);
    }

    pub(crate) fn detach(&mut self) {
        self.is_attached = false;
        self.flows.iter_mut().for_each(|flow| flow.credit = 0);
    }

    /// One that could not start says so all the same.
    pub(crate) fn move_to_background(&mut self) {
        if !self.has_failed() {
            self.detach();
            self.is_background = true;
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.end, Some(Err(_)))
    }

    pub(crate) fn is_background(&self) -> bool {
        self.is_background
    }

    pub(crate) fn describe(&self) -> Option<Program> {
        let exit = self.end.clone().and_then(Result::ok);
        self.program.clone().map(|it| Program { exit, ..it })
    }

    /// How much output waits for the host.
    pub(crate) fn held_bytes(&self) -> usize {
        match self.is_background {
            true => 0,
            false => self.flows.iter().map(|it| it.held.pending().len()).sum(),
        }
    }

    /// Makes sure that the host hears of the job's end, whatever output that drops.
    pub(crate) fn mark_killed(&mut self) {
        (self.is_attached, self.is_killed) = (true, true);
    }

    pub(crate) fn grant(&mut self, credit: Credit) {
        let output = match credit.stream() {
            Stream::Stdout if self.is_attached => Output::Stdout,
            Stream::Stderr if self.is_attached => Output::Stderr,
            Stream::Results if self.is_attached => Output::Results,
            _ => return,
        };
        let flow = self.flow(output);
        flow.credit = flow.credit.saturating_add(credit.bytes as usize);
    }

    /// How many bytes [`send`](Self::send) may be given now.
    pub(crate) fn room(&mut self, output: Output) -> usize {
        if self.is_background {
            return MAX_DATA_BYTES;
        }
        let flow = self.flow(output);
        if flow.held.pending().is_empty() {
            flow.credit.min(MAX_DATA_BYTES)
        } else {
            0
        }
    }

    pub(crate) fn send(&mut self, output: Output, data: &[u8], host: Option<&mut Connection>) {
        let Some(host) = host.filter(|_| !self.is_background) else {
            return self.hold(output, data);
        };
        let flow = self.flow(output);
        flow.credit = flow.credit.saturating_sub(data.len());
        host.send(&output.event(self.id, data));
    }

    /// Keeps output until there is credit for it.
    pub(crate) fn hold(&mut self, output: Output, data: &[u8]) {
        let limit = if self.is_background {
            TAIL_BYTES
        } else {
            usize::MAX
        };
        let held = &mut self.flow(output).held;
        held.tail().extend_from_slice(data);
        held.consume(held.pending().len().saturating_sub(limit));
    }

    /// Records how the job ended, or why it never started.
    pub(crate) fn finish(&mut self, end: Result<Exit, Failure>) {
        self.input = Input::default();
        self.end = Some(end);
    }

    /// Tells the host what is due. Returns true once that has included the end.
    pub(crate) fn report(&mut self, host: &mut Connection, poller: &mut Poller) -> bool {
        if !self.is_attached {
            return false;
        }
        if let Some(bytes) = self.input.take_credit() {
            host.send(&Event::Credit(self.id, Credit::new(Stream::Stdin, bytes)));
        }
        let mut is_behind = false;
        for (output, flow) in Output::ALL.into_iter().zip(&mut self.flows) {
            if is_behind && matches!(output, Output::Results) {
                // A result must not overtake what was printed before it.
                break;
            }
            let pending = flow.held.pending();
            let sendable = pending.get(..flow.credit).unwrap_or(pending);
            for data in sendable.chunks(MAX_DATA_BYTES) {
                host.send(&output.event(self.id, data));
            }
            if let count @ 1.. = sendable.len() {
                flow.credit -= count;
                flow.held.consume(count);
                if self.end.is_none() {
                    // The stream's pipe was passed over while this was held.
                    poller.come_back();
                }
            }
            is_behind |= !flow.held.pending().is_empty();
        }
        let is_drained = self.flows.iter().all(|flow| flow.held.pending().is_empty());
        match self.end.take_if(|_| is_drained || self.is_killed) {
            Some(Ok(exit)) => host.send(&Event::Exit(self.id, exit)),
            Some(Err(failure)) => host.send(&Event::Failed(self.id, failure)),
            None => return false,
        }
        true
    }

    fn flow(&mut self, output: Output) -> &mut Flow {
        let [stdout, stderr, results] = &mut self.flows;
        match output {
            Output::Stdout => stdout,
            Output::Stderr => stderr,
            Output::Results => results,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use keiki_protocol::Decoder;

    use super::*;

    /// What one report says: the bytes of output, and whether the end came after them.
    fn report(job: &mut Job) -> (usize, bool) {
        let mut poller = Poller::new().unwrap();
        let (mut connection, mut host) = Connection::pair(&mut poller);
        let is_over = job.report(&mut connection, &mut poller);
        let (mut decoder, mut bytes, mut has_exit) = (Decoder::new(), 0, false);
        loop {
            connection.flush(&mut poller).unwrap();
            while decoder.fill(|space| host.read(space)).is_ok() {}
            if connection.has_room() {
                break;
            }
            poller.wait(None).unwrap();
        }
        while let Some(event) = decoder.next_event().unwrap() {
            assert!(!has_exit);
            match event {
                Event::Results(_, data) => bytes += data.len(),
                other => has_exit = matches!(other, Event::Exit(..)),
            }
        }
        assert_eq!(has_exit, is_over);
        (bytes, is_over)
    }

    fn ended_job(output_bytes: usize) -> Job {
        let mut job = Job::new(JobId(1));
        job.hold(Output::Results, &vec![0; output_bytes]);
        job.finish(Ok(Exit::default()));
        job
    }

    #[test]
    fn the_end_waits_for_output_that_waits_for_credit() {
        let mut job = ended_job(WINDOW_BYTES as usize + 10);
        assert_eq!(report(&mut job), (WINDOW_BYTES as usize, false));
        job.grant(Credit::new(Stream::Stdout, 100));
        job.grant(Credit::new(Stream::Results, 4));
        assert_eq!(report(&mut job), (4, false));
        job.grant(Credit::new(Stream::Results, 100));
        assert_eq!(report(&mut job), (6, true));
    }

    #[test]
    fn a_result_waits_for_the_output_before_it() {
        let mut job = ended_job(5);
        job.hold(Output::Stdout, &vec![0; WINDOW_BYTES as usize + 1]);
        assert_eq!(report(&mut job), (0, false));
        job.grant(Credit::new(Stream::Stdout, 1));
        assert_eq!(report(&mut job), (5, true));
    }

    #[test]
    fn a_detached_job_is_silent_until_it_is_attached() {
        let mut job = ended_job(5);
        job.detach();
        assert_eq!(report(&mut job), (0, false));
        job.attach();
        assert_eq!(report(&mut job), (5, true));
    }

    #[test]
    fn a_job_in_the_background_keeps_the_last_of_its_output() {
        let mut job = Job::new(JobId(1));
        job.move_to_background();
        (0..5).for_each(|_| job.hold(Output::Results, &vec![0; TAIL_BYTES / 2]));
        job.finish(Ok(Exit::default()));
        assert_eq!(report(&mut job), (0, false));
        job.attach();
        assert_eq!(report(&mut job), (TAIL_BYTES, true));
    }

    #[test]
    fn a_killed_job_ends_without_credit() {
        let mut job = ended_job(5);
        job.detach();
        job.mark_killed();
        assert_eq!(report(&mut job), (0, true));
    }
}
