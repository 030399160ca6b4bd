//! Unpacks a tar archive, as a build's copy step does. The guest's own links are followed.

use std::fs::{self, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, XattrFlags, lsetxattr, makedev, mknodat};
use rustix::io::Errno;
use tar::{Entry, EntryType, Header, PaxExtension};

use crate::account::Account;

#[derive(Clone, Copy)]
pub(super) struct Owner {
    uid: u32,
    gid: u32,
}

impl Owner {
    /// As in a Dockerfile's `--chown`, a user alone stands for the group of the same number too.
    pub(super) fn find(spec: &str) -> io::Result<Option<Self>> {
        if spec.is_empty() {
            return Ok(None);
        }
        let account = Account::find(spec).map_err(|it| io::Error::other(it.message))?;
        let (uid, gid) = (
            account.credentials.uid.as_raw(),
            account.credentials.gid.as_raw(),
        );
        let gid = if spec.contains(':') { gid } else { uid };
        Ok(Some(Self { uid, gid }))
    }

    fn take(self, path: &Path) -> io::Result<()> {
        lchown(path, Some(self.uid), Some(self.gid))
    }
}

/// Only those that are new go to the `owner`.
pub(super) fn make_directories(path: &Path, owner: Option<Owner>) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|it| !it.exists()));
    fs::create_dir_all(path)?;
    (owner.into_iter()).try_for_each(|owner| missing.iter().try_for_each(|it| owner.take(it)))
}

pub(super) fn main(input: impl Read, root: &Path, owner: Option<Owner>) -> io::Result<()> {
    make_directories(root, owner)?;
    let mut archive = tar::Archive::new(BufReader::with_capacity(super::COPY_BYTES, input));
    archive.set_preserve_permissions(true);
    archive.set_preserve_ownerships(rustix::process::geteuid().is_root());
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?;
        let path = root.join(name.strip_prefix("/").unwrap_or(&name));
        // The machine's own are mounted there.
        let is_mounted = ["/dev", "/proc", "/sys"]
            .iter()
            .any(|it| root == "/" && path.starts_with(it));
        if is_mounted {
            continue;
        }
        if let Some(parent) = path.parent() {
            make_directories(parent, owner)?;
        }
        // A link to a directory, such as /bin, stays as it is.
        let is_linked = entry.header().entry_type().is_dir() && path.is_symlink() && path.is_dir();
        if is_linked {
            continue;
        }
        let attributes = attributes(&mut entry)?;
        if entry.unpack_in(root)? {
            complete(&path, entry.header(), owner)?;
            // A new owner would have cost it its capabilities.
            for (name, value) in attributes {
                match lsetxattr(&path, name, &value, XattrFlags::empty()) {
                    // Those of another system, such as macOS.
                    Err(Errno::NOTSUP) => {}
                    set => set?,
                }
            }
        }
    }
    Ok(())
}

fn attributes(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let records = entry.pax_extensions()?.into_iter().flatten().flatten();
    let attribute = |it: PaxExtension<'_>| {
        Some((
            it.key_bytes().strip_prefix(b"SCHILY.xattr.")?.into(),
            it.value_bytes().into(),
        ))
    };
    Ok(records.filter_map(attribute).collect())
}

/// Does what the library leaves undone: it makes a plain file of a device, and knows no other owner.
fn complete(path: &Path, header: &Header, mut owner: Option<Owner>) -> io::Result<()> {
    let special = match header.entry_type() {
        EntryType::Char => Some(FileType::CharacterDevice),
        EntryType::Block => Some(FileType::BlockDevice),
        EntryType::Fifo => Some(FileType::Fifo),
        _ => None,
    };
    if let Some(kind) = special {
        let number = |part: io::Result<Option<u32>>| part.ok().flatten().unwrap_or(0);
        let device = makedev(number(header.device_major()), number(header.device_minor()));
        let plain = path.symlink_metadata()?;
        owner.get_or_insert(Owner {
            uid: plain.uid(),
            gid: plain.gid(),
        });
        fs::remove_file(path)?;
        mknodat(CWD, path, kind, Mode::empty(), device)?;
    }
    if let Some(owner) = owner {
        owner.take(path)?;
        if !path.is_symlink() {
            // The new owner has cost it its set-id bits.
            fs::set_permissions(path, Permissions::from_mode(header.mode()?))?;
        }
    }
    Ok(())
}
