//! Keeping, for a save, the open files that only a descriptor leads to.
//!
//! Such a file is copied into the layer, in any mode, and is the layer's from then on. Nothing on
//! the host can tell, since it has no name there or is only being read.

use rustix::io::Result;

use super::Tree;
use crate::data::Source;
use crate::descriptors::Access;
use crate::inodes::NodeId;
use crate::layer::{Content, Record};

impl Tree {
    /// The host's files that are open, any of which may have lost its name.
    pub(crate) fn at_risk(&self) -> impl Iterator<Item = NodeId> {
        let held = self.descriptors.held();
        held.filter(|&node| self.store.scratch.is_some() && self.layer.data(node).is_none())
    }

    /// Copies `node` into the layer, unless a name still leads to it.
    pub(crate) fn rescue(&mut self, node: NodeId) -> Result<()> {
        let Some(file) = self.descriptors.get(node, Access::Read) else {
            return Ok(());
        };
        let on_host = self.host(node)?.status(&file)?.attributes;
        let is_pinned = self.descriptors.is_pinned(node);
        let has_name = on_host.links > 0 && (!is_pinned || self.locate(node).is_ok());
        // Writes to a copy would not reach the names that the guest has never looked up.
        let is_shared = on_host.links > 0 && self.inodes.get(node)?.writers > 0;
        // The layer's entry goes on showing whatever the host has put in the file's place.
        let is_replaced = self.inodes.get(node)?.is_mentioned() && self.locate(node).is_ok();
        if has_name || is_shared || is_replaced || self.was_covered(node) {
            return Ok(());
        }
        let mut attributes = self.attributes(node)?;
        let xattrs = self.xattrs(node)?;
        let (id, _) = self.store.copy(&Source::File(file), on_host.size)?;
        self.descriptors.close(node);
        // What the guest deleted was still counted as the host's, and is the layer's now.
        let is_charged = self.inodes.get_mut(node)?.remains.take().is_some();
        if is_charged {
            self.through.free(on_host.allocated_bytes(), 1);
        }
        if let Ok(record) = self.layer.record_mut(node) {
            record.content = Content::Data(id);
        } else {
            attributes.links = 0;
            let mut record = Record::new(attributes, Content::Data(id), node);
            record.is_charged = is_charged;
            self.layer.add_record(node, record);
            self.inodes.detach(node);
        }
        self.layer.set_xattrs(node, xattrs)
    }
}
