//! Which addresses are public, whatever their spelling.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

use ipnet::IpNet;

/// From IANA's special-purpose registries, and the clouds' own manuals.
const SPECIAL: [(&str, &str); 7] = [
    ("a loopback", "0.0.0.0/8 127.0.0.0/8 ::/127"),
    (
        "a private",
        "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10 64:ff9b:1::/48",
    ),
    ("a link-local", "169.254.0.0/16 fe80::/10"),
    (
        "a metadata",
        "169.254.169.254/32 169.254.170.2/32 169.254.170.23/32 100.100.100.200/32 \
         168.63.129.16/32 192.0.0.192/32 fd00:ec2::/32 fd20:ce::254/128",
    ),
    ("a multicast", "224.0.0.0/4 ff00::/8"),
    (
        "a documentation",
        "192.0.2.0/24 198.51.100.0/24 203.0.113.0/24 2001:db8::/32 3fff::/20",
    ),
    (
        "a reserved",
        "192.0.0.0/24 192.88.99.0/24 198.18.0.0/15 240.0.0.0/4 ::/3 2001::/23 4000::/2 8000::/1",
    ),
];

/// Addresses that are not public.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Block {
    range: IpNet,
    /// With its article.
    pub(crate) kind: &'static str,
}

/// The narrowest block that holds `address`, unless that is public.
pub(crate) fn special(address: IpAddr) -> Option<Block> {
    static BLOCKS: LazyLock<Vec<Block>> = LazyLock::new(|| {
        let blocks = |(kind, ranges): (_, &'static str)| {
            let ranges = ranges.split(' ').flat_map(str::parse);
            ranges.map(move |range| Block { range, kind })
        };
        SPECIAL.into_iter().flat_map(blocks).collect()
    });
    let address = reached(address);
    let holders = BLOCKS.iter().filter(|it| it.range.contains(&address));
    holders.max_by_key(|it| it.range.prefix_len()).copied()
}

/// The address that a packet ends at: mapped, NAT64 and 6to4 addresses lead to an IPv4 one.
pub(crate) fn reached(address: IpAddr) -> IpAddr {
    let IpAddr::V6(wide) = address else {
        return address;
    };
    match wide.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into(),
        _ => address,
    }
}

/// A range that merely sweeps over a special block, as `0.0.0.0/0` does, does not name it.
pub(crate) fn names(range: IpNet, address: IpAddr) -> bool {
    range.contains(&reached(address)) && special(address).is_none_or(|it| it.range.contains(&range))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kind(address: &str) -> &'static str {
        special(address.parse().unwrap()).map_or("public", |it| it.kind)
    }

    #[test]
    fn every_listed_range_is_one() {
        for range in SPECIAL.iter().flat_map(|it| it.1.split(' ')) {
            assert_eq!(range.parse::<IpNet>().unwrap().trunc().to_string(), range);
        }
    }

    #[test]
    fn special_addresses_are_known_in_every_spelling() {
        for (expected, addresses) in [
            (
                "a loopback",
                "127.9.9.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
            ),
            (
                "a private",
                "10.0.0.1 172.31.255.255 192.168.0.1 100.64.0.0 fd12::1 ::ffff:a00:1",
            ),
            ("a link-local", "169.254.0.1 fe80::1"),
            (
                "a metadata",
                "169.254.169.254 ::ffff:a9fe:a9fe 64:ff9b::a9fe:a9fe fd00:ec2::254 168.63.129.16",
            ),
            (
                "a reserved",
                "255.255.255.255 198.18.0.1 ::7f00:1 ::ffff:0:7f00:1 2001::1 100::1",
            ),
            (
                "public",
                "1.1.1.1 172.32.0.0 100.128.0.0 2606:4700::1 ::ffff:1.1.1.1 64:ff9b::101:101",
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(kind(address), expected, "{address}");
            }
        }
    }

    #[test]
    fn only_a_range_within_a_special_block_names_its_addresses() {
        let names = |range: &str, it: &str| names(range.parse().unwrap(), it.parse().unwrap());
        assert!(names("0.0.0.0/0", "1.1.1.1") && !names("0.0.0.0/0", "10.0.0.1"));
        assert!(names("10.0.0.0/8", "::ffff:10.0.0.1") && !names("10.1.0.0/16", "10.0.0.1"));
        assert!(!names("169.254.0.0/16", "169.254.169.254") && !names("fc00::/7", "fd00:ec2::254"));
        assert!(
            names("169.254.169.254/32", "169.254.169.254") && !names("::/0", "::ffff:10.0.0.1")
        );
    }
}
