//! The three things that the proxy asks of a network.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::Duration;

use rustix::io::Errno;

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
        keiki_resolver::use_built_in_lookups();
        Ok((name, 0).to_socket_addrs()?.map(|it| it.ip()).collect())
    }

    /// Only an address of its own can be both ends of a socket. Asking that sends nothing.
    fn is_own(&self, address: IpAddr) -> bool {
        // IPv6 prefers that source by itself, and may let a socket bind to any.
        let source = if address.is_ipv4() {
            address
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let chosen = UdpSocket::bind((source, 0)).and_then(|socket| {
            socket.connect((address, 9))?;
            socket.local_addr()
        });
        match chosen.map_err(|error| Errno::from_io_error(&error)) {
            Ok(source) => source.ip() == address,
            // If it cannot be told, this is the answer that refuses.
            Err(errno) => matches!(
                errno,
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)
            ),
        }
    }

    fn connect(&self, address: SocketAddr, time: Duration) -> io::Result<TcpStream> {
        TcpStream::connect_timeout(&address, time)
    }
}

#[test]
fn an_address_that_is_not_the_first_of_its_interface_is_known_too() {
    assert!(Direct.is_own([127, 0, 0, 2].into()) && !Direct.is_own([192, 0, 2, 1].into()));
}
