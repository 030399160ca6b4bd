//! The FUSE server behind a sandbox's workspace.

mod binding;
mod error;
mod transport;

pub use binding::{Binding, Mode, Owner};
pub use error::Error;
pub use transport::{Reply, Request};

/// Every system call that a server can make.
pub const SYSCALLS: &[libc::c_long] = &[libc::SYS_close];

/// A saved server.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct State(Owner);

/// One guest's workspace.
#[derive(Debug)]
pub struct Server(Owner);

impl Server {
    /// An unbound server.
    pub fn new(owner: Owner) -> Self {
        Self(owner)
    }
    /// Puts a directory behind the mount.
    pub fn bind(&mut self, _binding: Binding) -> Result<(), Error> {
        Ok(())
    }
    /// Answers one request.
    pub fn handle(&mut self, _request: &mut impl Request, _reply: &mut impl Reply) -> usize {
        0
    }
    /// The number of changed paths.
    pub fn changes(&self) -> u64 {
        0
    }
    /// Saves the server.
    pub fn save(&self) -> Result<State, Error> {
        Ok(State(self.0))
    }
    /// Restores a server.
    pub fn restore(state: State) -> Result<Self, Error> {
        Ok(Self(state.0))
    }
}
