//! Connections from the host into a guest. They do not live on in its copies.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use keiki_protocol::FORWARD_PORT;

use crate::running::ANSWER_TIME;
use crate::{Error, Result, Sandbox};

impl Sandbox {
    /// Connects to a vsock `port` of the guest. If nothing listens there, the stream just ends.
    pub fn connect_to_vsock(&mut self, port: u32) -> Result<UnixStream> {
        self.wake()?;
        self.session.flush();
        Ok(self.monitor.connect(port, false)?)
    }

    /// Connects to a TCP `port` of the guest's loopback. The stream needs no further calls on the
    /// sandbox, and each of its directions can be shut down alone.
    pub fn connect_to_port(&mut self, port: u16) -> Result<UnixStream> {
        self.dial(port)?.answer()
    }

    /// The same, for a caller that cannot wait for the guest: another thread can.
    pub fn dial(&mut self, port: u16) -> Result<Call> {
        let stream = self.connect_to_vsock(FORWARD_PORT)?;
        Ok(Call { stream, port })
    }
}

/// A connection that the guest has yet to make.
pub struct Call {
    stream: UnixStream,
    port: u16,
}

impl Call {
    /// Waits until it has, for up to a minute.
    pub fn answer(self) -> Result<UnixStream> {
        let Self { mut stream, port } = self;
        let mut open = || {
            let mut errno = [0];
            stream.set_read_timeout(Some(ANSWER_TIME))?;
            stream.write_all(&port.to_le_bytes())?;
            stream.read_exact(&mut errno)?;
            match errno {
                [0] => stream.set_read_timeout(None),
                [errno] => Err(io::Error::from_raw_os_error(errno.into())),
            }
        };
        open().map_err(|source| Error::Port { port, source })?;
        Ok(stream)
    }
}
