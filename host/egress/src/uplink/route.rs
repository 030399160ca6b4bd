//! The three things that the proxy asks of a network.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

/// A network. Each call may block.
pub trait Route: Send + Sync {
    /// The addresses of `name`, best first.
    fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;

    /// Whether `address` is one of the machine's own.
    fn is_own(&self, address: IpAddr) -> bool;

    /// Connects within `time`.
    fn connect(&self, address: SocketAddr, time: Duration) -> io::Result<TcpStream>;
}

/// This machine's network.
#[derive(Clone, Copy, Debug)]
pub struct Direct;

impl Route for Direct {
    fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        keiki_oci::use_built_in_lookups();
        Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect())
    }

    /// The kernel would send to such an address from that same one. Asking it sends nothing.
    fn is_own(&self, address: IpAddr) -> bool {
        let any: IpAddr = match address {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let source = UdpSocket::bind((any, 0)).and_then(|socket| {
            socket.connect((address, 9))?;
            socket.local_addr()
        });
        source.is_ok_and(|it| it.ip() == address)
    }

    fn connect(&self, address: SocketAddr, time: Duration) -> io::Result<TcpStream> {
        TcpStream::connect_timeout(&address, time)
    }
}
