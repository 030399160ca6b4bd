//! Takes in the guest's frames, and believes none of them.

use std::io::ErrorKind;
use std::time::Instant;

use keiki_protocol::{Event as Frame, Failure, JobId, Kind};
use rustix::net::{RecvFlags, recv};

use super::{Answer, Audience, Broken, JobState, MAX_QUEUED_EVENTS, Session, WINDOW};
use crate::{Event, Outcome, Reason, Stream, printable};

impl Session {
    pub(super) fn receive(&mut self) -> Result<(), Broken> {
        let mut decoder = std::mem::take(&mut self.decoder);
        match decoder.fill(|space| Ok(recv(&self.stream, space, RecvFlags::DONTWAIT)?.0)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return Err(Broken::Closed),
            Ok(_) => {}
        }
        let malformed = |error| Broken::Protocol(format!("sent a bad frame: {error}"));
        while let Some(frame) = decoder.next_event().map_err(malformed)? {
            self.take_frame(frame)?;
        }
        self.decoder = decoder;
        Ok(())
    }

    pub(super) fn take_frame(&mut self, frame: Frame<'_>) -> Result<(), Broken> {
        if self.arrived - self.delivered > MAX_QUEUED_EVENTS {
            return Err(Broken::Protocol("sent too many frames".into()));
        }
        match frame {
            Frame::Welcome(_) => self.answer = Some(Answer::Welcome),
            Frame::Frozen(frozen) => self.answer = Some(Answer::Frozen(frozen.jobs)),
            Frame::Listing(listing) => self.answer = Some(Answer::Listing(listing)),
            Frame::Stdout(id, bytes) => self.take_output(id, Stream::Stdout, bytes)?,
            Frame::Stderr(id, bytes) => self.take_output(id, Stream::Stderr, bytes)?,
            Frame::Results(id, bytes) => self.take_output(id, Stream::Results, bytes)?,
            Frame::Credit(id, credit) => {
                let job = self.running(id)?;
                job.input_room = WINDOW.min(job.input_room + credit.bytes as usize);
                self.announce_room(id);
            }
            Frame::Started(id, started) => {
                if !std::mem::replace(&mut self.running(id)?.has_started, true) {
                    self.report(id, Event::Started(id, started.pid));
                }
            }
            Frame::Exit(id, exit) => self.finish(id, exit.into())?,
            Frame::Failed(id, failure) => self.finish(id, failure.into())?,
            Frame::Refused(id, refusal) if id != JobId::NONE => {
                let failure = Failure {
                    message: refusal.message,
                    ..Failure::default()
                };
                self.finish(id, failure.into())?;
            }
            Frame::Refused(_, refusal)
                if [Kind::ARRANGE, Kind::NETWORK].contains(&Kind(refusal.kind)) =>
            {
                self.answer = Some(Answer::Declined(printable(refusal.message.as_bytes())));
            }
            Frame::Refused(_, refusal) => {
                let why = printable(refusal.message.as_bytes());
                return Err(Broken::Protocol(format!("refused a request: {why}")));
            }
            Frame::Pong if self.pings > 1 => self.pings -= 1,
            Frame::Pong => {
                self.pings = 0;
                self.answer.get_or_insert(Answer::Pong);
            }
            Frame::Unknown(..) => {}
        }
        Ok(())
    }

    pub(super) fn announce_room(&mut self, id: JobId) {
        if let Ok(job) = self.running(id)
            && job.input_room > 0
            && !std::mem::replace(&mut job.has_room_event, true)
        {
            self.report(id, Event::InputRoom(id));
        }
    }

    pub(super) fn running(&mut self, id: JobId) -> Result<&mut JobState, Broken> {
        let job = self.jobs.get_mut(&id).filter(|job| !job.has_ended);
        job.ok_or_else(|| Broken::Protocol(format!("spoke of job {id}, which is not running")))
    }

    fn take_output(&mut self, id: JobId, stream: Stream, bytes: &[u8]) -> Result<(), Broken> {
        let (last, job) = (self.arrived, self.running(id)?);
        if job
            .deadline
            .is_some_and(|deadline| deadline < Instant::now())
        {
            job.late_bytes += bytes.len();
        }
        match job.flows.get_mut(stream as usize) {
            Some((received, _)) if *received + bytes.len() <= WINDOW => *received += bytes.len(),
            _ => {
                return Err(Broken::Protocol(
                    "sent more output than it had credit for".into(),
                ));
            }
        }
        match job.events.back_mut() {
            Some((number, Event::Output(_, kind, earlier)))
                if (*number, *kind) == (last, stream) =>
            {
                earlier.extend(bytes)
            }
            _ => self.report(id, Event::Output(id, stream, bytes.to_vec())),
        }
        Ok(())
    }

    fn report(&mut self, id: JobId, event: Event) {
        if let Some(job) = self.jobs.get_mut(&id) {
            self.arrived += 1;
            job.events.push_back((self.arrived, event));
        }
    }

    pub(crate) fn finish(&mut self, id: JobId, outcome: Outcome) -> Result<(), Broken> {
        let job = self.running(id)?;
        job.has_ended = true;
        let (audience, turn) = (job.audience, job.turn.take());
        // One that has had its turn shows that those before it have had theirs.
        let freed = turn
            .as_ref()
            .filter(|_| outcome.error.is_none() && outcome.reason != Reason::Signal);
        (self.earlier_cells).retain(|earlier, context| {
            *earlier != id.0 && Some(&*context) != freed.map(|it| &it.context)
        });
        match turn {
            Some(turn) if turn.is_last || outcome.interpreter_ended => {
                _ = self.interpreters.remove(&turn.context)
            }
            // Otherwise it may have been refused or cancelled before an interpreter had started.
            Some(turn) if outcome.error.is_none() && outcome.reason != Reason::Signal => {
                self.interpreters.insert(turn.context, turn.user);
            }
            _ => {}
        }
        match audience {
            Audience::Nobody => _ = self.untrack(id),
            _ => self.report(id, Event::Finished(id, outcome)),
        }
        self.start_clocks();
        Ok(())
    }
}
