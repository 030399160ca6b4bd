//! Saving and restoring a server whose workspace is empty, as a template's is.

use serde::{Deserialize, Serialize};

use crate::descriptors::Access;
use crate::handles::{Handle, HandleId, Handles};
use crate::inodes::NodeId;
use crate::tree::Tree;
use crate::{Error, Limits, Owner, Server};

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
    /// The guest's handles on the root, in ascending order.
    root_handles: Vec<u64>,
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
        if !self.root_handles.is_sorted_by(|a, b| a < b)
            || !self.root_handles.iter().all(|id| issued.contains(id))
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
        Ok(State {
            version: VERSION,
            owner: self.owner,
            next_node: self.tree.inodes.next_id().0,
            next_handle: self.handles.next_id().0,
            root_handles: self.handles.iter().map(|(id, _)| id.0).collect(),
        })
    }

    /// Makes an unbound server that carries on from `state`.
    pub fn restore(state: State) -> Result<Self, Error> {
        state.validate()?;
        let limits = Limits::default();
        let mut tree = Tree::new(NodeId(state.next_node), &limits);
        let mut handles = Handles::new(HandleId(state.next_handle), &limits);
        let root = Handle {
            node: NodeId::ROOT,
            access: Access::Read,
        };
        for id in state.root_handles {
            handles
                .open_as(HandleId(id), &mut tree.inodes, root)
                .map_err(|_| Error::StateDamaged("it has too many handles"))?;
        }
        Ok(Self {
            owner: state.owner,
            mode: None,
            tree,
            handles,
        })
    }
}
