//! Frames from the guest to the host.

use crate::frame::{Frame, FrameWriter};
use crate::{
    Credit, Error, Exit, Failure, Frozen, JobId, Kind, Listing, MAX_DATA_BYTES, Refusal, Started,
    Welcome,
};

/// A frame from the guest. Decoding bounds its size; what it says is still the guest's word.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    /// Answers `Hello`.
    Welcome(Welcome),
    /// Answers `Ping`.
    Pong,
    /// Answers `Freeze`.
    Frozen(Frozen),
    /// Answers `List`.
    Listing(Listing),
    /// A request, which named this job or none, had no effect.
    Refused(JobId, Refusal),
    /// A program that was to be announced is running.
    Started(JobId, Started),
    /// A job has ended, and all its output has been sent.
    Exit(JobId, Exit),
    /// A job could not start.
    Failed(JobId, Failure),
    /// Lets the host send more of a job's input.
    Credit(JobId, Credit),
    /// Some of a job's standard output.
    Stdout(JobId, &'a [u8]),
    /// Some of a job's standard error.
    Stderr(JobId, &'a [u8]),
    /// Some of a cell's JSON lines. A line may span frames.
    Results(JobId, &'a [u8]),
    /// A kind from a later version, to be ignored.
    Unknown(JobId, Kind),
}

impl<'a> Event<'a> {
    /// The kind and the job that stand in this frame's header.
    pub fn address(&self) -> (Kind, JobId) {
        match *self {
            Self::Welcome(_) => (Kind::WELCOME, JobId::NONE),
            Self::Pong => (Kind::PONG, JobId::NONE),
            Self::Frozen(_) => (Kind::FROZEN, JobId::NONE),
            Self::Listing(_) => (Kind::LISTING, JobId::NONE),
            Self::Refused(job, _) => (Kind::REFUSED, job),
            Self::Started(job, _) => (Kind::STARTED, job),
            Self::Exit(job, _) => (Kind::EXIT, job),
            Self::Failed(job, _) => (Kind::FAILED, job),
            Self::Credit(job, _) => (Kind::STDIN_CREDIT, job),
            Self::Stdout(job, _) => (Kind::STDOUT, job),
            Self::Stderr(job, _) => (Kind::STDERR, job),
            Self::Results(job, _) => (Kind::RESULTS, job),
            Self::Unknown(job, kind) => (kind, job),
        }
    }

    /// Appends the frame to `out`.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if the payload is over [`MAX_DATA_BYTES`]. `out` is then unchanged.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        let (kind, job) = self.address();
        let frame = FrameWriter {
            out,
            kind,
            job,
            limit: MAX_DATA_BYTES,
        };
        match self {
            Self::Welcome(welcome) => frame.message(welcome),
            Self::Frozen(frozen) => frame.message(frozen),
            Self::Listing(listing) => frame.message(listing),
            Self::Refused(_, refusal) => frame.message(refusal),
            Self::Started(_, started) => frame.message(started),
            Self::Exit(_, exit) => frame.message(exit),
            Self::Failed(_, failure) => frame.message(failure),
            Self::Credit(_, credit) => frame.message(credit),
            Self::Stdout(_, data) | Self::Stderr(_, data) | Self::Results(_, data) => {
                frame.bytes(data)
            }
            Self::Pong | Self::Unknown(..) => frame.bytes(&[]),
        }
    }

    pub(crate) fn decode(frame: Frame<'a>) -> Result<Self, Error> {
        let job = frame.job;
        Ok(match frame.kind {
            Kind::WELCOME => Self::Welcome(frame.message()?),
            Kind::PONG => Self::Pong,
            Kind::FROZEN => Self::Frozen(frame.message()?),
            Kind::LISTING => Self::Listing(frame.message()?),
            Kind::REFUSED => Self::Refused(job, frame.message()?),
            Kind::STARTED => Self::Started(job, frame.message()?),
            Kind::EXIT => Self::Exit(job, frame.message()?),
            Kind::FAILED => Self::Failed(job, frame.message()?),
            Kind::STDIN_CREDIT => Self::Credit(job, frame.message()?),
            Kind::STDOUT => Self::Stdout(job, frame.payload),
            Kind::STDERR => Self::Stderr(job, frame.payload),
            Kind::RESULTS => Self::Results(job, frame.payload),
            kind => Self::Unknown(job, kind),
        })
    }
}
