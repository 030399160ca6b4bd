//! Applying the masks to inodes. A name that no pattern could match costs a few comparisons.

use keiki_masks::Rule;
use rustix::io::{Errno, Result};

use super::{Location, Tree};
use crate::host::Status;
use crate::inodes::{NodeId, Place};
use crate::secrets::{Stamp, Verdict};

impl Tree {
    pub(crate) fn may_be_secret(&self, place: &Place) -> bool {
        self.secrets.masks.may_match(place.name.as_bytes())
    }

    /// Whether `node` is a regular file with a name that a pattern could match.
    pub(super) fn is_suspect(&self, node: NodeId) -> bool {
        self.inodes.get(node).is_ok_and(|inode| {
            inode.kind.is_file() && inode.places().iter().any(|it| self.may_be_secret(it))
        })
    }

    /// Whether a mask covers one of the names at which the file `node` was last seen.
    ///
    /// Once such a file has lost its name it cannot be judged, and the host may have put a secret
    /// in it first. So a descriptor that is still open for it is not read.
    pub(super) fn was_covered(&self, node: NodeId) -> bool {
        let is_covered = |place: &Place| {
            let path = self.inodes.host_path(place).ok();
            path.is_none_or(|path| self.secrets.rule(&path, false).is_some())
        };
        self.inodes.get(node).is_ok_and(|inode| {
            let mut places = inode.places().iter();
            places.any(|it| self.may_be_secret(it) && is_covered(it))
        })
    }

    /// Judges `status`, which the host has at `place`.
    pub(super) fn judge(&mut self, place: &Place, status: &Status) -> Result<Verdict> {
        if !self.may_be_secret(place) {
            return Ok(Verdict::Plain);
        }
        let directory = self.host_directory(place.parent)?;
        let path = self.inodes.host_path(place)?;
        let host = self.hosts.get(path.volume)?;
        self.secrets.judge(host, &directory, path, status)
    }

    /// The most severe verdict on any known name of `node`, which is at `location`.
    pub(super) fn judge_at(&mut self, node: NodeId, location: &Location) -> Result<Verdict> {
        let Some(place) = &location.place else {
            return Ok(Verdict::Plain);
        };
        let mut verdict = self.judge(place, &location.status)?;
        if location.status.attributes.is_hard_linked() {
            for other in self.inodes.get(node)?.places().to_vec() {
                if self.may_be_secret(&other)
                    && let Ok(Some(status)) = self.find_on_host(&other)
                    && status.identity == location.status.identity
                {
                    verdict = verdict.max(self.judge(&other, &status)?);
                }
            }
        }
        Ok(verdict)
    }

    /// A file that has lost its name is judged no more: see [`Self::was_covered`].
    pub(crate) fn verdict(&mut self, node: NodeId) -> Result<Verdict> {
        if !self.is_suspect(node) {
            return Ok(Verdict::Plain);
        }
        match self.locate(node) {
            Ok(location) => self.judge_at(node, &location),
            Err(Errno::STALE) => Ok(Verdict::Plain),
            Err(errno) => Err(errno),
        }
    }

    /// Refuses a change to the host's `node` if that is masked. Otherwise the result is the
    /// guest's own, and stays in view.
    pub(crate) fn guard_secret(&mut self, node: NodeId) -> Result<()> {
        if self.verdict(node)?.withholds() {
            return Err(Errno::PERM);
        }
        self.claim(node);
        Ok(())
    }

    /// Refuses to change what the host has at `place` if that is masked or hidden, and to put
    /// there what would be hidden.
    pub(crate) fn guard_secret_place(&mut self, place: &Place, for_directory: bool) -> Result<()> {
        if !self.may_be_secret(place) {
            return Ok(());
        }
        let path = self.inodes.host_path(place)?;
        let is_withheld = match self.find_on_host(place)? {
            Some(status) => self.judge(place, &status)?.withholds(),
            None => false,
        };
        if is_withheld || self.secrets.rule(&path, for_directory) == Some(Rule::Hide) {
            return Err(Errno::PERM);
        }
        Ok(())
    }

    /// Refuses to move a directory to or from `place` if a pattern depends on that path.
    pub(crate) fn guard_anchor(&self, place: &Place) -> Result<()> {
        let path = self.inodes.host_path(place)?;
        if self.secrets.masks.anchors(&path.names()) {
            return Err(Errno::PERM);
        }
        Ok(())
    }

    /// Has `node`, as this request leaves it, count as written by the guest.
    pub(crate) fn claim(&mut self, node: NodeId) {
        if self.is_suspect(node) && !self.claimed.contains(&node) {
            self.claimed.push(node);
        }
    }

    pub(crate) fn stamp_claimed(&mut self) {
        while let Some(node) = self.claimed.pop() {
            let (Ok(location), Ok(inode)) = (self.locate(node), self.inodes.get(node)) else {
                continue;
            };
            for place in inode.places() {
                if self.may_be_secret(place)
                    && let Ok(path) = self.inodes.host_path(place)
                {
                    let stamp = Stamp::of(&location.status.attributes);
                    self.secrets.own.insert(path, stamp);
                }
            }
        }
    }
}
