//! The FUSE protocol: from a request's bytes to an operation, and from its result to a reply.
//!
//! Whatever the guest sent is checked here, once. The caller's ids only name the owner of a new
//! file in the layer: virtio-fs has the guest's kernel check permissions, and nothing on the host
//! depends on its doing so.

mod abi;
mod directories;
mod files;
mod message;
mod metadata;
mod names;
mod session;
mod xattrs;

use rustix::io::{Errno, Result};

use self::abi::opcode;
use self::directories::Detail;
use self::message::{Answer, Arguments};
use crate::inodes::NodeId;
use crate::transport::{Reply, Request};
use crate::volume::Volume;
use crate::write::{CopyOnWrite, WriteThrough, Writer};
use crate::{Mode, Owner, Server};

/// The most data that one request or reply carries.
const MAX_TRANSFER_BYTES: u32 = 1 << 20;

/// One request being answered.
struct Exchange<'a> {
    server: &'a mut Server,
    /// The inode that the header names. It need not exist.
    node: NodeId,
    caller: Owner,
    arguments: Arguments<'a>,
    answer: Answer<'a>,
}

/// Answers one request, and returns the length of the reply.
pub(crate) fn exchange(
    server: &mut Server,
    request: &mut dyn Request,
    reply: &mut dyn Reply,
) -> usize {
    let Ok((header, arguments)) = Arguments::after_header(request) else {
        return 0;
    };
    let mut exchange = Exchange {
        server,
        node: NodeId(header.nodeid),
        caller: Owner {
            uid: header.uid,
            gid: header.gid,
        },
        arguments,
        answer: Answer::new(reply),
    };
    let outcome = exchange.dispatch(header.opcode);
    match header.opcode {
        opcode::FORGET | opcode::BATCH_FORGET | opcode::INTERRUPT => 0,
        _ => exchange.answer.finish(header.unique, outcome),
    }
}

impl Exchange<'_> {
    fn dispatch(&mut self, opcode: u32) -> Result<()> {
        match opcode {
            opcode::INIT => self.init(),
            opcode::DESTROY => self.destroy(),
            opcode::FORGET => self.forget(),
            opcode::BATCH_FORGET => self.batch_forget(),

            opcode::GETATTR => self.getattr(),
            opcode::SETATTR => self.setattr(),
            opcode::READLINK => self.readlink(),
            opcode::STATFS => self.statfs(),

            opcode::GETXATTR => self.getxattr(),
            opcode::LISTXATTR => self.listxattr(),
            opcode::SETXATTR => self.setxattr(),
            opcode::REMOVEXATTR => self.removexattr(),

            opcode::LOOKUP => self.lookup(),
            opcode::MKNOD => self.mknod(),
            opcode::MKDIR => self.mkdir(),
            opcode::SYMLINK => self.symlink(),
            opcode::LINK => self.link(),
            opcode::UNLINK => self.unlink(),
            opcode::RMDIR => self.rmdir(),
            opcode::RENAME => self.rename(),
            opcode::RENAME2 => self.rename2(),

            opcode::CREATE => self.create(),
            opcode::TMPFILE => self.tmpfile(),
            opcode::OPEN => self.open(),
            opcode::READ => self.read(),
            opcode::WRITE => self.write(),
            opcode::FALLOCATE => self.fallocate(),
            opcode::LSEEK => self.lseek(),
            opcode::FSYNC | opcode::FSYNCDIR => self.fsync(),
            // The host's disk is not the guest's to sync. But once this has been refused, `sync` no
            // longer waits for the guest's own writeback.
            opcode::SYNCFS => Ok(()),
            opcode::RELEASE | opcode::RELEASEDIR => self.release(),

            opcode::OPENDIR => self.opendir(),
            opcode::READDIR => self.readdir(Detail::Names),
            opcode::READDIRPLUS => self.readdir(Detail::Attributes),

            // The guest remembers this answer, and does without the operation from then on.
            _ => Err(Errno::NOSYS),
        }
    }

    /// The only way for a request to change `node`, or the names in it.
    fn writer(&self, node: NodeId) -> Result<&'static dyn Writer> {
        match self.server.mode {
            _ if node.volume() != Volume::WORKSPACE => Err(Errno::ROFS),
            Some(Mode::Copy) => Ok(&CopyOnWrite),
            // A deleted file that was rescued for a save.
            Some(Mode::WriteThrough) if self.server.tree.layer.data(node).is_some() => {
                Ok(&CopyOnWrite)
            }
            Some(Mode::WriteThrough) => Ok(&WriteThrough),
            Some(Mode::ReadOnly) | None => Err(Errno::ROFS),
        }
    }
}
