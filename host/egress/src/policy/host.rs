//! What a guest may ask for: a name or an address, in the one spelling that rules compare.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    /// In lower case, without a final dot.
    Name(String),
    Address(IpAddr),
}

impl Host {
    pub(crate) fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }

    /// As in a URL.
    pub(crate) fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        if let Ok(address) = bare.unwrap_or(text).parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        if !text.is_ascii() {
            return Err("write a name in ASCII, in its xn-- form if need be");
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && (label.bytes()).all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
        };
        if name.len() > MAX_NAME_BYTES || !name.split('.').all(is_label) || name.starts_with('-') {
            return Err("it is neither a host's name nor an address");
        }
        match name.rsplit('.').next().is_some_and(is_numeric) {
            true => (as_inet_aton(&name).map(|it| Self::Address(it.into())))
                .ok_or("it ends in a number, and is no address"),
            false => Ok(Self::Name(name)),
        }
    }
}

fn is_numeric(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|it| it.is_ascii_hexdigit()),
        None => label.bytes().all(|it| it.is_ascii_digit()),
    }
}

/// Resolvers take `127.1`, `0x7f.0.0.1` and `2130706433` for addresses.
fn as_inet_aton(name: &str) -> Option<Ipv4Addr> {
    let number = |label: &str| match label.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => u32::from_str_radix(label, if label.starts_with('0') { 8 } else { 10 }).ok(),
    };
    let numbers: Vec<u32> = name.split('.').map(number).collect::<Option<_>>()?;
    let (last, leading) = numbers.split_last().filter(|it| it.1.len() < 4)?;
    let mut octets = last.to_be_bytes();
    for (octet, number) in octets.iter_mut().zip(leading) {
        *octet = u8::try_from(*number).ok().filter(|_| *octet == 0)?;
    }
    Some(octets.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numeric_names_are_the_addresses_that_a_resolver_would_make_of_them() {
        let spellings =
            "127.0.0.1. 127.1 127.0.1 0x7F.1 0177.0.0.01 2130706433 0x7f000001 [::ffff:7f00:1]";
        for text in spellings.split(' ') {
            assert_eq!(
                text.parse(),
                Ok(Host::Address([127, 0, 0, 1].into())),
                "{text}"
            );
        }
    }

    #[test]
    fn what_is_no_name_is_refused() {
        for text in [
            "",
            ".",
            "a..b",
            "a b",
            "a\0.test",
            "a/b",
            "é.test",
            "1.256.1.1",
            "a.1",
            "fe80::1%1",
            "-a",
        ] {
            assert!(text.parse::<Host>().is_err(), "{text}");
        }
        assert_eq!("_X.1a.Test.".parse(), Ok(Host::Name("_x.1a.test".into())));
    }
}
