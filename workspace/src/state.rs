//! Saving and restoring a server: what the guest refers to, and none of the files themselves.

use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

use crate::attributes::Permissions;
use crate::descriptors::Access;
use crate::handles::{Handle, HandleId, Handles};
use crate::inodes::{Inode, Inodes, NodeId, Place, Substitute};
use crate::name::Name;
use crate::tree::Tree;
use crate::{Error, Limits, Mode, Owner, Server};

const VERSION: u32 = 1;
/// More ids than a guest could use up in years.
const MAX_ID: u64 = 1 << 48;

/// A saved [`Server`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    version: u32,
    owner: Owner,
    /// The guest may still hold ids of what it has removed, which must not come to mean new files.
    next_node: u64,
    next_handle: u64,
    /// All but the root.
    inodes: Vec<SavedInode>,
    /// Each handle's id, its inode and whether it may write, in ascending order.
    handles: Vec<(u64, u64, bool)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedInode {
    id: u64,
    /// As in a mode.
    kind: u32,
    lookups: u64,
    /// The permissions on the host, and those shown in their place.
    substitute: Option<[u32; 2]>,
    /// Each of its directories, and its name there.
    places: Vec<(u64, Vec<u8>)>,
}

impl SavedInode {
    fn new((id, inode): (NodeId, &Inode)) -> Self {
        Self {
            id: id.0,
            kind: inode.kind.as_raw_mode(),
            lookups: inode.lookups,
            substitute: inode
                .substitute
                .map(|it| [it.on_host.bits(), it.shown.bits()]),
            places: inode
                .places()
                .iter()
                .map(|it| (it.parent.0, it.name.as_bytes().into()))
                .collect(),
        }
    }
}

fn restore_inodes(saved: &[SavedInode], table: &mut Inodes) -> rustix::io::Result<()> {
    for saved in saved {
        let inode = table.restore(NodeId(saved.id), FileType::from_raw_mode(saved.kind))?;
        inode.lookups = saved.lookups;
        inode.substitute = (saved.substitute.map(|it| it.map(Permissions::of_mode)))
            .map(|[on_host, shown]| Substitute { on_host, shown });
    }
    for saved in saved {
        for (parent, name) in &saved.places {
            let (parent, name) = (NodeId(*parent), Name::new(name)?);
            table.restore_place(NodeId(saved.id), Place { parent, name })?;
        }
    }
    Ok(())
}

impl State {
    fn validate(&self) -> Result<(), Error> {
        if self.version != VERSION {
            return Err(Error::StateVersion {
                found: self.version,
                supported: VERSION,
            });
        }
        if !(NodeId::FIRST_FREE.0..MAX_ID).contains(&self.next_node)
            || !(HandleId::FIRST.0..MAX_ID).contains(&self.next_handle)
        {
            return Err(Error::StateDamaged("an id is out of range"));
        }
        let issued = HandleId::FIRST.0..self.next_handle;
        if !self.handles.is_sorted_by(|a, b| a.0 < b.0)
            || !self.handles.iter().all(|(id, ..)| issued.contains(id))
        {
            return Err(Error::StateDamaged(
                "a handle is repeated or was never issued",
            ));
        }
        Ok(())
    }
}

impl Server {
    /// Saves a server that has no directory and holds no file, not even a deleted one that is
    /// still open.
    pub fn save(&self) -> Result<State, Error> {
        if self.tree.host.is_some() {
            return Err(Error::SaveWithDirectory);
        }
        if self.changes() > 0 || self.handles.iter().any(|(_, it)| it.node != NodeId::ROOT) {
            return Err(Error::SaveWithFiles);
        }
        Ok(self.state(Vec::new()))
    }

    /// Saves a server that is not in `copy` mode. Its copy is to be bound to a directory that has
    /// the same files, and the guest gets `ESTALE` for any that is missing.
    pub fn save_share(&self) -> Result<State, Error> {
        if self.mode == Some(Mode::Copy) {
            return Err(Error::SaveWithDirectory);
        }
        if self.tree.descriptors.has_pinned() {
            return Err(Error::SaveWithPinnedFile);
        }
        let inodes = self
            .tree
            .inodes
            .iter()
            .filter(|(node, _)| *node != NodeId::ROOT);
        Ok(self.state(inodes.map(SavedInode::new).collect()))
    }

    fn state(&self, inodes: Vec<SavedInode>) -> State {
        let handles = self.handles.iter();
        State {
            version: VERSION,
            owner: self.owner,
            next_node: self.tree.inodes.next_id().0,
            next_handle: self.handles.next_id().0,
            inodes,
            handles: handles
                .map(|(id, it)| (id.0, it.node.0, it.access == Access::Write))
                .collect(),
        }
    }

    /// Makes an unbound server that carries on from `state`.
    pub fn restore(state: State) -> Result<Self, Error> {
        state.validate()?;
        let limits = Limits::default();
        let mut tree = Tree::new(NodeId(state.next_node), &limits);
        let mut handles = Handles::new(HandleId(state.next_handle), &limits);
        restore_inodes(&state.inodes, &mut tree.inodes)
            .map_err(|_| Error::StateDamaged("its inodes do not form a tree"))?;
        for (id, node, writes) in state.handles {
            let access = if writes { Access::Write } else { Access::Read };
            handles
                .open_as(
                    HandleId(id),
                    &mut tree.inodes,
                    Handle {
                        node: NodeId(node),
                        access,
                    },
                )
                .map_err(|_| Error::StateDamaged("it has too many handles, or one of no inode"))?;
        }
        Ok(Self {
            owner: state.owner,
            mode: None,
            tree,
            handles,
        })
    }
}
