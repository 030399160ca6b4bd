//! Frames from the host to the guest.

use crate::frame::{Frame, FrameWriter};
use crate::{
    Arrange, Cell, Context, Credit, Error, Exec, FileJob, Hello, JobId, Kind, List, Network,
    Refresh, Signal, StartInterpreter, Thaw, Window,
};

/// A frame from the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// The first frame of a connection. Answered by `Welcome`.
    Hello(Hello),
    /// Answered by `Pong`.
    Ping,
    /// Stops the workload so that the machine can be saved. Answered by `Frozen`.
    Freeze,
    /// Ends a freeze. It has no answer, and a guest that is not frozen takes it too.
    Thaw(Thaw),
    /// Resets the machine, which ends its monitor.
    Shutdown,
    /// Has the guest look at the host's files afresh. It has no answer.
    Refresh(Refresh),
    /// Moves the workspace and mounts data sets. It has no answer.
    Arrange(Arrange),
    /// Asks what is running. Answered by `Listing`.
    List(List),
    /// Kills a context's interpreter and cells. It has no answer.
    EndContext(Context),
    /// Opens the guest's way out. It has no answer.
    Network(Network),
    /// Starts a program.
    Exec(JobId, Exec),
    /// Starts or replaces the interpreter.
    StartInterpreter(JobId, StartInterpreter),
    /// Runs code in the interpreter.
    Cell(JobId, Cell),
    /// Works on the guest's files.
    File(JobId, FileJob),
    /// Lets a job run on in the background, where the last of its output is kept.
    Detach(JobId),
    /// Changes the size of a job's terminal.
    Resize(JobId, Window),
    /// Takes over a detached job, with a full window on every stream.
    Attach(JobId),
    /// Signals a job's process group.
    Signal(JobId, Signal),
    /// Kills all of a job's processes. Its end is reported even if it lacks credit or is detached.
    Kill(JobId),
    /// Lets the guest send more of a job's output.
    Credit(JobId, Credit),
    /// Input for a job, within its credit.
    Stdin(JobId, &'a [u8]),
    /// The end of a job's input.
    StdinEnd(JobId),
    /// A kind from a later version. Answered by `Refused`.
    Unknown(JobId, Kind),
}

impl<'a> Request<'a> {
    /// The kind and the job that stand in this frame's header.
    pub fn address(&self) -> (Kind, JobId) {
        match *self {
            Self::Hello(_) => (Kind::HELLO, JobId::NONE),
            Self::Ping => (Kind::PING, JobId::NONE),
            Self::Freeze => (Kind::FREEZE, JobId::NONE),
            Self::Thaw(_) => (Kind::THAW, JobId::NONE),
            Self::Shutdown => (Kind::SHUTDOWN, JobId::NONE),
            Self::Refresh(_) => (Kind::REFRESH, JobId::NONE),
            Self::Arrange(_) => (Kind::ARRANGE, JobId::NONE),
            Self::List(_) => (Kind::LIST, JobId::NONE),
            Self::EndContext(_) => (Kind::END_CONTEXT, JobId::NONE),
            Self::Network(_) => (Kind::NETWORK, JobId::NONE),
            Self::Exec(job, _) => (Kind::EXEC, job),
            Self::StartInterpreter(job, _) => (Kind::START_INTERPRETER, job),
            Self::Cell(job, _) => (Kind::CELL, job),
            Self::File(job, _) => (Kind::FILE, job),
            Self::Detach(job) => (Kind::DETACH, job),
            Self::Resize(job, _) => (Kind::RESIZE, job),
            Self::Attach(job) => (Kind::ATTACH, job),
            Self::Signal(job, _) => (Kind::SIGNAL, job),
            Self::Kill(job) => (Kind::KILL, job),
            Self::Credit(job, _) => (Kind::OUTPUT_CREDIT, job),
            Self::Stdin(job, _) => (Kind::STDIN, job),
            Self::StdinEnd(job) => (Kind::STDIN_END, job),
            Self::Unknown(job, kind) => (kind, job),
        }
    }

    /// Appends the frame to `out`.
    ///
    /// # Errors
    ///
    /// [`Error::TooLarge`] if the payload is over its limit. `out` is then unchanged.
    pub fn encode(&self, out: &mut Vec<u8>) -> Result<(), Error> {
        let (kind, job) = self.address();
        let frame = FrameWriter {
            out,
            kind,
            job,
            limit: kind.request_limit(),
        };
        match self {
            Self::Hello(hello) => frame.message(hello),
            Self::Thaw(thaw) => frame.message(thaw),
            Self::Refresh(refresh) => frame.message(refresh),
            Self::Arrange(arrange) => frame.message(arrange),
            Self::List(list) => frame.message(list),
            Self::EndContext(context) => frame.message(context),
            Self::Network(network) => frame.message(network),
            Self::File(_, file) => frame.message(file),
            Self::Resize(_, window) => frame.message(window),
            Self::Exec(_, exec) => frame.message(exec),
            Self::StartInterpreter(_, start) => frame.message(start),
            Self::Cell(_, cell) => frame.message(cell),
            Self::Signal(_, signal) => frame.message(signal),
            Self::Credit(_, credit) => frame.message(credit),
            Self::Stdin(_, data) => frame.bytes(data),
            Self::Ping
            | Self::Freeze
            | Self::Shutdown
            | Self::Detach(_)
            | Self::Attach(_)
            | Self::Kill(_)
            | Self::StdinEnd(_)
            | Self::Unknown(..) => frame.bytes(&[]),
        }
    }

    pub(crate) fn decode(frame: Frame<'a>) -> Result<Self, Error> {
        let job = frame.job;
        Ok(match frame.kind {
            Kind::HELLO => Self::Hello(frame.message()?),
            Kind::PING => Self::Ping,
            Kind::FREEZE => Self::Freeze,
            Kind::THAW => Self::Thaw(frame.message()?),
            Kind::SHUTDOWN => Self::Shutdown,
            Kind::REFRESH => Self::Refresh(frame.message()?),
            Kind::ARRANGE => Self::Arrange(frame.message()?),
            Kind::LIST => Self::List(frame.message()?),
            Kind::END_CONTEXT => Self::EndContext(frame.message()?),
            Kind::NETWORK => Self::Network(frame.message()?),
            Kind::EXEC => Self::Exec(job, frame.message()?),
            Kind::START_INTERPRETER => Self::StartInterpreter(job, frame.message()?),
            Kind::CELL => Self::Cell(job, frame.message()?),
            Kind::FILE => Self::File(job, frame.message()?),
            Kind::DETACH => Self::Detach(job),
            Kind::RESIZE => Self::Resize(job, frame.message()?),
            Kind::ATTACH => Self::Attach(job),
            Kind::SIGNAL => Self::Signal(job, frame.message()?),
            Kind::KILL => Self::Kill(job),
            Kind::OUTPUT_CREDIT => Self::Credit(job, frame.message()?),
            Kind::STDIN => Self::Stdin(job, frame.payload),
            Kind::STDIN_END => Self::StdinEnd(job),
            kind => Self::Unknown(job, kind),
        })
    }
}
