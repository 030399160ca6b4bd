//! The guest's way out. It has no network device, so programs are given the look of one.
//!
//! Lookups get stand-in addresses. `routes` sends all outward TCP to loopback, `steering` brings it
//! to one listener, and the carrier, a tool, takes each connection on to the host over vsock. None
//! of this guards anything: the host decides.

mod routes;
mod steering;
pub(crate) mod trust;

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use keiki_protocol::{Failure, Network};
use rustix::process::{Pid, WaitStatus};

use self::trust::Trust;
use crate::error::Context;
use crate::tool;

/// The guest's own address, and its name server's. Stand-ins come from the rest of 198.18.0.0/15,
/// which RFC 2544 keeps from being anyone's.
pub(crate) const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub(crate) const RESOLV_CONF: &str = "nameserver 198.18.0.1\n";
const DNS_PORT: u16 = 53;

#[derive(Default)]
pub(crate) struct Gateway {
    carrier: Option<Carrier>,
    pub(crate) trust: Trust,
}

/// Init keeps the sockets, so that a carrier which is killed can be replaced.
struct Carrier {
    /// The listener, the raw socket and the name server's.
    sockets: [OwnedFd; 3],
    _steering: OwnedFd,
    pid: Option<Pid>,
}

impl Gateway {
    pub(crate) fn open(&mut self, network: Network, null: &File) -> Result<(), Failure> {
        let carrier = match &mut self.carrier {
            Some(carrier) => carrier,
            none => none.insert(Carrier::prepare().or_fail(
                "set up its network; the kernel may lack CONFIG_BPF_SYSCALL or CONFIG_IP_MULTIPLE_TABLES",
            )?),
        };
        carrier.start(null)?;
        (self.trust.replace(network.certificates)).or_fail("install the proxy's certificates")
    }

    /// Takes note that some process has ended.
    pub(crate) fn reaped(&mut self, pid: Pid, status: WaitStatus, null: &File) {
        if let Some(carrier) = self.carrier.as_mut().filter(|it| it.pid == Some(pid)) {
            carrier.pid = None;
            // One that gave up by itself would only do so again.
            if status.signaled()
                && let Err(failure) = carrier.start(null)
            {
                crate::report(&failure.message);
            }
        }
    }
}

impl Carrier {
    fn prepare() -> io::Result<Self> {
        // This comes first, since it is what a foreign kernel is likely to refuse.
        let listener = steering::listener()?;
        let steering = steering::steer_to(&listener)?;
        routes::install()?;
        let sockets = [
            listener,
            steering::watcher()?,
            UdpSocket::bind((OWN_ADDRESS, DNS_PORT))?.into(),
        ];
        // An image's own file is that of the machine that built it, or a link to a service.
        let _ = fs::remove_file("/etc/resolv.conf");
        fs::write("/etc/resolv.conf", RESOLV_CONF)?;
        Ok(Self {
            sockets,
            _steering: steering,
            pid: None,
        })
    }

    fn start(&mut self, null: &File) -> Result<(), Failure> {
        if self.pid.is_none() {
            let descriptors = [[null.as_fd(); 3], self.sockets.each_ref().map(AsFd::as_fd)];
            self.pid = Some(tool::start_service(
                tool::CARRY,
                descriptors.as_flattened(),
            )?);
        }
        Ok(())
    }
}
