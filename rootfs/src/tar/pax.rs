//! PAX records, which say what does not fit in the header that follows them.
//!
//! A record is `LENGTH KEY=VALUE\n`. Its length counts all of it, and its value may be any bytes.

use std::collections::BTreeMap;
use std::str::{self, FromStr};

use super::acl;
use crate::entry::{ACCESS_ACL, DEFAULT_ACL, Time};
use crate::{Error, Result};

const XATTR: &[u8] = b"SCHILY.xattr.";
const NANOSECONDS: u32 = 1_000_000_000;

/// What the extension headers before an entry have said of it.
#[derive(Default)]
pub(super) struct Extended {
    pub(super) path: Option<Vec<u8>>,
    pub(super) link: Option<Vec<u8>>,
    pub(super) size: Option<u64>,
    pub(super) uid: Option<u32>,
    pub(super) gid: Option<u32>,
    pub(super) mtime: Option<Time>,
    pub(super) major: Option<u32>,
    pub(super) minor: Option<u32>,
    pub(super) xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// A sparse file's header has a false name and size, for programs that cannot expand it.
    pub(super) sparse_path: Option<Vec<u8>>,
    pub(super) sparse_size: Option<u64>,
    /// Offsets and lengths in turn.
    pub(super) sparse_map: Vec<u64>,
    pub(super) has_map_in_data: bool,
}

fn garbled() -> Error {
    Error::malformed("a PAX record is garbled or out of range")
}

pub(super) fn decimal<T: FromStr>(digits: &[u8]) -> Result<T> {
    let value = str::from_utf8(digits).ok().and_then(|it| it.parse().ok());
    value.ok_or_else(garbled)
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let mut parts = bytes.splitn(2, |&byte| byte == separator);
    parts.next().zip(parts.next())
}

impl Extended {
    pub(super) fn parse(&mut self, mut records: &[u8]) -> Result<()> {
        while records.first().is_some_and(|&byte| byte != 0) {
            let length = decimal(split_once(records, b' ').ok_or_else(garbled)?.0)?;
            let record;
            (record, records) = records.split_at_checked(length).ok_or_else(garbled)?;
            let pair = (record.strip_suffix(b"\n"))
                .and_then(|record| split_once(split_once(record, b' ')?.1, b'='));
            let (key, value) = pair.ok_or_else(garbled)?;
            self.set(key, value)?;
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if let Some(name) = key.strip_prefix(XATTR) {
            self.xattrs.insert(unescape(name), value.to_vec());
            return Ok(());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(parse_time(value)?),
            b"SCHILY.devmajor" => self.major = Some(decimal(value)?),
            b"SCHILY.devminor" => self.minor = Some(decimal(value)?),
            b"SCHILY.acl.access" => self.set_acl(ACCESS_ACL, value),
            b"SCHILY.acl.default" => self.set_acl(DEFAULT_ACL, value),
            b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.has_map_in_data = decimal::<u32>(value)? > 0,
            b"GNU.sparse.map" | b"GNU.sparse.offset" | b"GNU.sparse.numbytes" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse_map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The binary form is exact, so it wins where an archive has both.
    fn set_acl(&mut self, name: &[u8], text: &[u8]) {
        if let Some(value) = acl::encode(text, name == DEFAULT_ACL) {
            self.xattrs.entry(name.to_vec()).or_insert(value);
        }
    }
}

fn parse_time(text: &[u8]) -> Result<Time> {
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    if !fraction.iter().all(u8::is_ascii_digit) {
        return Err(garbled());
    }
    let digits = Vec::from_iter(fraction.iter().chain(&[b'0'; 9]).take(9).copied());
    let (mut seconds, mut nanoseconds): (i64, u32) = (decimal(whole)?, decimal(&digits)?);
    if whole.starts_with(b"-") && nanoseconds > 0 {
        seconds = seconds.checked_sub(1).ok_or_else(garbled)?;
        nanoseconds = NANOSECONDS - nanoseconds;
    }
    Ok(Time {
        seconds,
        nanoseconds,
    })
}

pub(super) fn format_time(time: Time) -> String {
    match (time.seconds, time.nanoseconds) {
        (seconds, 0) => seconds.to_string(),
        (seconds @ 0.., nanoseconds) => format!("{seconds}.{nanoseconds:09}"),
        (seconds, nanoseconds) => format!("-{}.{:09}", -(seconds + 1), NANOSECONDS - nanoseconds),
    }
}

/// A key cannot hold `=`, so GNU tar escapes that and its escape.
fn unescape(mut name: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    loop {
        let byte;
        (byte, name) = match name {
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
    }
}

pub(super) fn xattr_key(name: &[u8]) -> Vec<u8> {
    let escaped = name.iter().flat_map(|byte| match byte {
        b'=' => b"%3D",
        b'%' => b"%25",
        _ => std::slice::from_ref(byte),
    });
    XATTR.iter().chain(escaped).copied().collect()
}

pub(super) fn record(key: &[u8], value: &[u8]) -> Vec<u8> {
    let rest = key.len() + value.len() + " =\n".len();
    let digits = |length: usize| length.to_string().len();
    let length = rest + digits(rest + digits(rest));
    [length.to_string().as_bytes(), b" ", key, b"=", value, b"\n"].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_states_its_own_length_where_that_gains_a_digit() {
        for bytes in 0..1100 {
            let record = record(b"k", &vec![b'\n'; bytes]);
            assert!(record.starts_with(format!("{} k=", record.len()).as_bytes()));
        }
    }

    #[test]
    fn a_time_before_1970_has_its_fraction_counted_forwards() {
        for (text, seconds, nanoseconds) in [
            ("1.500000000", 1, 500_000_000),
            ("-0.250000000", -1, 750_000_000),
            ("-2", -2, 0),
        ] {
            let time = parse_time(text.as_bytes()).unwrap();
            assert_eq!((time.seconds, time.nanoseconds), (seconds, nanoseconds));
            assert_eq!(format_time(time), text);
        }
    }

    #[test]
    fn a_record_whose_length_is_wrong_is_refused() {
        for records in [
            "0 a=b\n",
            "5 a=b\n",
            "7 a=b\n",
            "6 abc\n",
            "a=b\n",
            "9 uid=-1\n",
        ] {
            assert!(Extended::default().parse(records.as_bytes()).is_err());
        }
    }
}
