//! The first bytes from a guest: whether they begin TLS, and for which server.

use std::io;

use rustls::server::Acceptor;

use crate::call::Break;
use crate::event::Objection;
use crate::policy::host::Host;
use crate::socket::Socket;

/// Several times a hello with post-quantum keys.
const MAX_HELLO_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 4096;

/// What has been read, and is yet to be passed on.
pub(crate) struct Opening(pub(crate) Vec<u8>);

impl Opening {
    /// Reads enough to tell whether it [is TLS](Self::is_tls).
    pub(crate) async fn read(guest: &Socket) -> io::Result<Self> {
        let mut opening = Self(Vec::new());
        while opening.is_in_doubt() && opening.extend(guest).await? {}
        Ok(opening)
    }

    fn is_in_doubt(&self) -> bool {
        matches!(*self.0, [] | [0x14..=0x18]) || matches!(*self.0, [0x16, ..] if self.0.len() < 6)
    }

    /// Any kind of record counts, and any version: some servers pass over an alert that comes
    /// first, and most do not look at the version of the first record.
    pub(crate) fn is_tls(&self) -> bool {
        matches!(
            *self.0,
            [0x14..=0x18, 0x03, ..] | [0x16, _, _, _, _, 0x01, ..]
        )
    }

    /// Reads the whole hello, which must ask for `host` if that is a name.
    pub(crate) async fn check(&mut self, guest: &Socket, host: &Host) -> Result<(), Break> {
        let (mut acceptor, mut given) = (Acceptor::default(), 0);
        let unreadable = || Objection::denied("it begins like TLS, but no server name can be read");
        loop {
            if given == self.0.len() && !self.extend(guest).await? {
                return Err(Break::Reset);
            }
            let taken = acceptor.read_tls(&mut self.0.split_at(given).1);
            given += taken.map_err(|_| unreadable())?;
            match acceptor.accept() {
                Ok(Some(hello)) => {
                    return Ok(check_name(hello.client_hello().server_name(), host)?);
                }
                Ok(None) if given < MAX_HELLO_BYTES => {}
                _ => return Err(unreadable().into()),
            }
        }
    }

    /// Returns false at the end of the stream.
    async fn extend(&mut self, guest: &Socket) -> io::Result<bool> {
        let mut buffer = vec![0; READ_BYTES];
        let count = guest.read(&mut buffer).await?;
        self.0.extend(buffer.split_at(count).0);
        Ok(count > 0)
    }
}

/// TLS has no server name for an address.
pub(crate) fn check_name(server_name: Option<&str>, host: &Host) -> Result<(), Objection> {
    match (server_name, host) {
        (None, Host::Address(_)) => Ok(()),
        (None, Host::Name(_)) => Err(Objection::denied("its TLS names no server")),
        (Some(name), _) if name.parse().as_ref() == Ok(host) => Ok(()),
        (Some(name), _) => Err(Objection::denied(format_args!(
            "its TLS asks for another server, {name}"
        ))),
    }
}
