//! Turns `USER[:GROUP]` into the ids that a process runs with.

use keiki_protocol::Failure;
use rustix::process::{Gid, Uid};

use crate::error::failure;

/// The ids that a process runs with.
#[derive(Debug, PartialEq)]
pub(crate) struct Credentials {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
    pub(crate) groups: Vec<Gid>,
}

/// A user of the guest.
#[derive(Debug)]
pub(crate) struct Account {
    pub(crate) credentials: Credentials,
    /// A number that the image does not list has no name.
    pub(crate) name: Option<String>,
    pub(crate) home: String,
}

impl Account {
    /// Reads the tables afresh, since a job may have added a user. An image may have neither.
    pub(crate) fn find(spec: &str) -> Result<Self, Failure> {
        let [passwd, group] =
            ["/etc/passwd", "/etc/group"].map(|path| std::fs::read(path).unwrap_or_default());
        let (passwd, group) = (
            String::from_utf8_lossy(&passwd),
            String::from_utf8_lossy(&group),
        );
        let found = keiki_protocol::Account::resolve(spec, &passwd, &group).map_err(failure)?;
        Ok(Self {
            credentials: Credentials {
                uid: Uid::from_raw(found.uid),
                gid: Gid::from_raw(found.gid),
                groups: found.groups.into_iter().map(Gid::from_raw).collect(),
            },
            name: found.name,
            home: found.home,
        })
    }
}
