//! Gives loopback the guest's address, and all the TCP that has no other route.
//!
//! Anything else, such as UDP, still finds the network unreachable at once.

use std::io;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use super::OWN_ADDRESS;

const LOOPBACK: u32 = 1;
const TABLE: u8 = 100;
/// After the main and the default table, so that a container's bridge comes first.
const PRIORITY: u32 = 40_000;
const INET: u8 = libc::AF_INET as u8;

/// From linux/fib_rules.h.
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_IP_PROTO: u16 = 22;
const FR_ACT_TO_TBL: u8 = 1;

pub(super) fn install() -> io::Result<()> {
    let (own, device) = (&OWN_ADDRESS.octets()[..], &LOOPBACK.to_ne_bytes()[..]);
    // ip rule add priority 40000 iif lo ipproto tcp table 100
    create(
        libc::RTM_NEWRULE,
        &[INET, 0, 0, 0, TABLE, 0, 0, FR_ACT_TO_TBL, 0, 0, 0, 0],
        &[
            (FRA_PRIORITY, &PRIORITY.to_ne_bytes()),
            (FRA_IIFNAME, b"lo\0"),
            (FRA_IP_PROTO, &[libc::IPPROTO_TCP as u8]),
        ],
    )?;
    // ip address add 198.18.0.1/32 dev lo
    let header = [&[INET, 32, 0, libc::RT_SCOPE_UNIVERSE], device].concat();
    create(libc::RTM_NEWADDR, &header, &[(libc::IFA_LOCAL, own)])?;
    // ip route add local default dev lo src 198.18.0.1 table 100
    create(
        libc::RTM_NEWROUTE,
        &[
            INET,
            0,
            0,
            0,
            TABLE,
            libc::RTPROT_STATIC,
            libc::RT_SCOPE_HOST,
            libc::RTN_LOCAL,
            0,
            0,
            0,
            0,
        ],
        &[(libc::RTA_OIF, device), (libc::RTA_PREFSRC, own)],
    )
}

/// One request of rtnetlink(7). What exists already is as good as made.
fn create(kind: u16, header: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
    const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
    let mut body = header.to_vec();
    for (name, value) in attributes {
        body.extend(
            [
                &(4 + value.len() as u16).to_ne_bytes(),
                &name.to_ne_bytes(),
                *value,
            ]
            .concat(),
        );
        body.resize(body.len().next_multiple_of(4), 0);
    }
    let flags =
        (libc::NLM_F_REQUEST | libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
    let length = (HEADER_BYTES + body.len()) as u32;
    let message = [
        &length.to_ne_bytes()[..],
        &kind.to_ne_bytes(),
        &flags.to_ne_bytes(),
        &[0; 8],
        &body,
    ];

    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )?;
    net::send(&socket, &message.concat(), SendFlags::empty())?;
    let mut answer = [0; HEADER_BYTES + 4];
    net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match -i32::from_ne_bytes([a, b, c, d]) {
        0 | libc::EEXIST => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}
