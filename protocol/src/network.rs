//! A guest's way out: the request that opens it, and how each connection then begins.

use prost::Message;

/// The size of what comes before the host in a [`Dial`].
pub const DIAL_HEADER_BYTES: usize = 3;

/// Has the guest answer lookups and carry its outward connections to the host.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Network {
    /// The authorities that its programs are to trust, as PEM, in place of any earlier ones.
    #[prost(string, tag = "1")]
    pub certificates: String,
}

/// The first bytes on a connection to the host's [`EGRESS_PORT`](crate::EGRESS_PORT): the port as
/// two bytes, little-endian, the length of the host as one, and the host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dial {
    /// A name, or an address as text.
    pub host: String,
    /// A TCP port. Zero asks only whether the name may be looked up.
    pub port: u16,
}

/// The byte that answers a [`Dial`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum DialAnswer {
    /// The stream now leads to the server, unless this was a lookup.
    Admitted = 0,
    /// The policy refuses it.
    Denied = 1,
    /// The server cannot be reached.
    Unreachable = 2,
}

impl Dial {
    /// The bytes to send, unless the host has over 255.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let length = u8::try_from(self.host.len()).ok()?;
        Some(
            [
                &self.port.to_le_bytes()[..],
                &[length],
                self.host.as_bytes(),
            ]
            .concat(),
        )
    }

    /// How many bytes follow `header`.
    pub fn host_bytes([.., length]: [u8; DIAL_HEADER_BYTES]) -> usize {
        length.into()
    }

    /// Joins a header and the bytes that followed it.
    pub fn decode([low, high, _]: [u8; DIAL_HEADER_BYTES], host: &[u8]) -> Self {
        Self {
            host: String::from_utf8_lossy(host).into(),
            port: u16::from_le_bytes([low, high]),
        }
    }
}
