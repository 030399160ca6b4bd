//! The owner's side of handing a workspace to a jailed monitor.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Mutex;

use super::helper::Helper;
use super::messages::{Failure, Task};
use crate::error::Context;
use crate::jail::{Ids, Layers, mounts};
use crate::threads::lock;

type Result<T> = std::result::Result<T, Failure>;

/// The most user namespaces that are kept for use as id maps.
const MAX_ID_MAPS: usize = 64;

/// Turns directories into what monitors of one launcher can be given.
#[derive(Debug)]
pub(super) struct Attacher {
    program: PathBuf,
    pub(super) layers: Layers,
    /// The namespaces that map the owner of a directory to a monitor's user.
    id_maps: Mutex<BTreeMap<(Ids, Ids), OwnedFd>>,
}

impl Attacher {
    pub(super) fn new(program: PathBuf, layers: Layers) -> Self {
        Self {
            program,
            layers,
            id_maps: Mutex::default(),
        }
    }

    /// For a monitor that has yet to start. If it is root's, it must reach files with these ids.
    pub(super) fn for_new(
        &self,
        directory: BorrowedFd<'_>,
        read_only: bool,
    ) -> Result<(OwnedFd, Ids)> {
        let mount = match (self.layers.namespaces, self.layers.privileged) {
            (false, _) => directory
                .try_clone_to_owned()
                .context("open the workspace")?,
            (true, true) => {
                mounts::detach(directory, read_only, None).context("mount the workspace")?
            }
            (true, false) => {
                let helper = Helper::start(&self.program)?;
                let ((), mut rights) = helper.ask(&Task::Detach { read_only }, &[directory])?;
                rights.take().context("receive the workspace's mount")?
            }
        };
        Ok((mount, owner_of(directory)?))
    }

    /// For a monitor that, if it is root's, reaches files as `user`. That takes an id-mapped mount,
    /// and `None` says that the file system has none.
    pub(super) fn for_user(
        &self,
        user: Ids,
        directory: BorrowedFd<'_>,
        read_only: bool,
    ) -> Result<Option<OwnedFd>> {
        let owner = owner_of(directory)?;
        if !self.layers.privileged || owner == user {
            return Ok(Some(self.for_new(directory, read_only)?.0));
        }
        if !self.layers.user_namespaces {
            return Ok(None);
        }
        let mut id_maps = lock(&self.id_maps);
        if !id_maps.contains_key(&(owner, user)) {
            if id_maps.len() == MAX_ID_MAPS {
                id_maps.pop_first();
            }
            id_maps.extend(self.id_map(owner, user).map(|map| ((owner, user), map)));
        }
        let detach = |map: &OwnedFd| mounts::detach(directory, read_only, Some(map.as_fd())).ok();
        Ok(id_maps.get(&(owner, user)).and_then(detach))
    }

    fn id_map(&self, owner: Ids, user: Ids) -> Result<OwnedFd> {
        let helper = Helper::start(&self.program)?;
        helper.ask::<()>(&Task::HoldUserNamespace, &[])?;
        let path = |name| format!("/proc/{}/{name}", helper.pid());
        let namespace = fs::write(path("uid_map"), exchange(owner.uid, user.uid))
            .and_then(|()| fs::write(path("gid_map"), exchange(owner.gid, user.gid)))
            .and_then(|()| File::open(path("ns/user")));
        Ok(namespace.context("map the workspace's owner")?.into())
    }
}

/// An id map in which two ids change places. A file with an id that is left out cannot be written.
fn exchange(one: u32, other: u32) -> String {
    let (low, high) = (one.min(other), one.max(other));
    let kept = [
        0..low,
        low.saturating_add(1)..high,
        high.saturating_add(1)..u32::MAX,
    ];
    let kept = (kept.into_iter().filter(|ids| !ids.is_empty()))
        .map(|ids| format!("{0} {0} {1}\n", ids.start, ids.len()));
    let back = (low != high).then(|| format!("{high} {low} 1\n"));
    kept.chain([format!("{low} {high} 1\n")])
        .chain(back)
        .collect()
}

fn owner_of(directory: BorrowedFd<'_>) -> Result<Ids> {
    let stat = rustix::fs::fstat(directory).context("examine the workspace")?;
    Ok(Ids {
        uid: stat.st_uid,
        gid: stat.st_gid,
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_id_map_leaves_no_id_out() {
        let map = "1 1 65533\n65535 65535 4294901760\n0 65534 1\n65534 0 1\n";
        assert_eq!(super::exchange(0, 65534), map);
        assert_eq!(super::exchange(5, 5), "0 0 5\n6 6 4294967289\n5 5 1\n");
    }
}
