//! Finding the paths that differ.
//!
//! In a directory that is still the host's own, only the layer's entries can differ. Any other is
//! listed on both sides. So the walk is as large as the change.

use std::collections::BTreeSet;
use std::io;

use keiki_masks::Rule;
use rustix::io::Result;

use super::{Budget, Change, Kind, OnHost, Review, unless_stale};
use crate::inodes::{NodeId, Place};
use crate::layer::Content;
use crate::name::Name;
use crate::paths::HostPath;
use crate::secrets::Verdict;
use crate::tree::Found;

/// The paths that have been met, and those of them that are yet to be compared.
struct Walk {
    seen: BTreeSet<Vec<u8>>,
    pending: Vec<Vec<u8>>,
    budget: Budget,
}

impl Walk {
    fn add(&mut self, path: Vec<u8>) -> io::Result<()> {
        let mut names = path.split(|&byte| byte == b'/');
        if !names.any(|name| name == b".git") && !self.seen.contains(&path) {
            self.budget.spend(&path)?;
            self.seen.insert(path.clone());
            self.pending.push(path);
        }
        Ok(())
    }
}

impl Review {
    /// Every path outside a `.git` at which a file or link may differ, in the order of their
    /// bytes. Some may have the same content on both sides. Anything else counts as absent.
    ///
    /// It fails for a path of over 4,095 bytes, or beyond 256 MiB of paths: some two million.
    pub fn changes(&mut self) -> io::Result<Vec<Change>> {
        let mut walk = Walk {
            seen: BTreeSet::new(),
            pending: Vec::new(),
            budget: Budget::new(),
        };
        for (place, _) in self.tree.layer.entries(NodeId::ROOT) {
            walk.add(place.name.as_bytes().to_vec())?;
        }
        for path in &self.twins {
            walk.add(path.clone())?;
        }
        let mut changes = Vec::new();
        self.withheld.clear();
        while let Some(path) = walk.pending.pop() {
            let (before, after) = (self.on_host(&path)?, self.in_guest(&path)?);
            for name in self.names_beneath(&path, before.as_ref(), after)? {
                walk.add([&path, name.as_bytes()].join(&b'/'))?;
            }
            changes.extend(self.compare(path, before, after)?);
            self.tree.settle();
        }
        changes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        self.withheld.sort_unstable();
        Ok(changes)
    }

    /// The names in the directory at `path` that may differ.
    fn names_beneath(
        &mut self,
        path: &[u8],
        before: Option<&OnHost>,
        after: Option<Found>,
    ) -> Result<Vec<Name>> {
        let mut names = Vec::new();
        if let Some(Found { node, .. }) = after.filter(|it| it.attributes.kind.is_dir()) {
            if self.is_at_home(node, path) {
                let entries = self.tree.layer.entries(node);
                return Ok(entries.map(|(place, _)| place.name.clone()).collect());
            }
            unless_stale(self.tree.visit_entries(node, |entry| {
                names.push(entry.name);
                Ok(())
            }))?;
        }
        if before.is_some_and(|it| it.status.attributes.kind.is_dir() && !it.verdict.withholds()) {
            let host = self.tree.host(NodeId::ROOT)?;
            let directory = host.directory(&HostPath::in_workspace(path).names())?;
            host.list(&directory, |entry| {
                names.push(entry.name);
                Ok(())
            })?;
        }
        Ok(names)
    }

    fn compare(
        &mut self,
        path: Vec<u8>,
        on_host: Option<OnHost>,
        in_guest: Option<Found>,
    ) -> Result<Option<Change>> {
        let verdict = on_host.as_ref().map_or(&Verdict::Plain, |it| &it.verdict);
        let before = match self.originals.get(&path) {
            _ if *verdict == Verdict::Hidden => None,
            Some(&(_, kind)) => kind,
            None => (on_host.as_ref()).and_then(|it| Kind::of(&it.status.attributes)),
        };
        let mut after = in_guest.and_then(|it| Kind::of(&it.attributes));
        if let Some(Found { node, attributes }) = in_guest
            && attributes.kind.is_file()
            && self.tree.layer.data(node).is_none()
        {
            if unless_stale(self.tree.locate(node))?.is_none() {
                after = None;
            } else if before == after && self.is_at_home(node, &path) {
                return Ok(None);
            }
        }
        let rule = (self.tree.secrets).rule(&HostPath::in_workspace(&path), false);
        // A masked file that has been moved would come out with its stand-ins.
        let is_stand_in = match in_guest {
            Some(found) => self.tree.verdict(found.node)?.withholds(),
            None => false,
        };
        if verdict.withholds() || is_stand_in || rule == Some(Rule::Hide) {
            self.withheld.extend(before.or(after).map(|_| path));
            return Ok(None);
        }
        Ok(before.or(after).map(|_| Change {
            path,
            before,
            after,
        }))
    }

    /// Whether `node` shows what the host has at `path`.
    fn is_at_home(&self, node: NodeId, path: &[u8]) -> bool {
        let (layer, inodes) = (&self.tree.layer, &self.tree.inodes);
        let is_there = |place: &Place| inodes.host_path(place).is_ok_and(|it| it.bytes == path);
        layer
            .record(node)
            .is_none_or(|it| it.content == Content::Host)
            && inodes
                .get(node)
                .is_ok_and(|it| it.places().iter().any(is_there))
    }
}
