//! What a program can do, and how that is done through the server and on a plain directory.

use std::os::fd::{AsRawFd, OwnedFd};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use rustix::fs::{self as sys, AtFlags, CWD, OFlags, RenameFlags, XattrFlags};
use rustix::io::{Errno, Result, pwrite};

use crate::guest::{self, Guest};
use crate::rig::Rig;

/// Links dangle, so that the plain directory cannot follow one where the guest does not.
pub(super) const DANGLING: &str = "nowhere";

/// An attribute's name, and its new value unless it is to be removed.
type Xattr = (&'static str, Option<(&'static [u8], XattrFlags)>);

#[derive(Clone, Debug)]
pub(super) enum Operation {
    Create(String),
    Tmpfile(String),
    Open(String, OFlags),
    OnFile(Index, OnFile),
    Mkdir(String),
    Symlink(String),
    Link(String, String),
    Rename(String, String, RenameFlags),
    Unlink(String),
    Rmdir(String),
    Chmod(String, u32),
    Xattr(String, Xattr),
}

/// What is done with one of the open files.
#[derive(Clone, Debug)]
pub(super) enum OnFile {
    Write(u64, &'static str),
    Truncate(u64),
    Xattr(Xattr),
    /// Only for a file from `O_TMPFILE` that has never had a name.
    Name(String),
    Close,
}

/// An open file, and whether it is still to get its first name.
pub(super) type Files<T> = Vec<(T, bool)>;

pub(super) fn operation() -> impl Strategy<Value = Operation> {
    use Operation::*;
    let names = |depth| vec(select(vec!["a", "b", "c"]), depth).prop_map(|it| it.join("/"));
    let path = || prop_oneof![3 => names(1), 4 => names(2), 1 => names(3)];
    let access = select(vec![OFlags::RDWR, OFlags::RDWR | OFlags::TRUNC]);
    let how = select(vec![
        RenameFlags::empty(),
        RenameFlags::NOREPLACE,
        RenameFlags::EXCHANGE,
    ]);
    let xattr = || {
        let flags = select(vec![
            XattrFlags::empty(),
            XattrFlags::CREATE,
            XattrFlags::REPLACE,
        ]);
        let value = (select(vec![&b""[..], b"value"]), flags);
        (
            select(vec!["user.a", "user.b"]),
            proptest::option::weighted(0.7, value),
        )
    };
    let text = select(vec!["x", "longer"]);
    let on_file = prop_oneof![
        3 => (0..9000u64, text).prop_map(|(at, it)| self::OnFile::Write(at, it)),
        1 => (0..20u64).prop_map(self::OnFile::Truncate),
        1 => xattr().prop_map(self::OnFile::Xattr),
        3 => path().prop_map(self::OnFile::Name),
        1 => Just(self::OnFile::Close),
    ];
    prop_oneof![
        3 => path().prop_map(Create),
        2 => prop_oneof![names(0), names(1)].prop_map(Tmpfile),
        4 => (path(), access).prop_map(|(path, flags)| Open(path, flags)),
        10 => (any::<Index>(), on_file).prop_map(|(file, what)| OnFile(file, what)),
        3 => path().prop_map(Mkdir),
        1 => path().prop_map(Symlink),
        3 => (path(), path()).prop_map(|(old, new)| Link(old, new)),
        8 => (path(), path(), how).prop_map(|(old, new, how)| Rename(old, new, how)),
        4 => path().prop_map(Unlink),
        3 => path().prop_map(Rmdir),
        1 => (path(), select(vec![0o700, 0o755])).prop_map(|(path, mode)| Chmod(path, mode)),
        2 => (path(), xattr()).prop_map(|(path, xattr)| Xattr(path, xattr)),
    ]
}

impl Operation {
    pub(super) fn serve(&self, guest: &mut Guest, files: &mut Files<guest::Open>) -> Result<()> {
        match self {
            Self::Create(path) => files.push((guest.create(path, 0o600)?, false)),
            Self::Tmpfile(path) => files.push((guest.tmpfile(path, 0o600)?, true)),
            Self::Open(path, flags) => files.push((guest.open(path, *flags)?, false)),
            Self::OnFile(..) if files.is_empty() => {}
            Self::OnFile(index, what) => match (what, index.get_mut(files)) {
                (OnFile::Write(at, text), (it, _)) => guest.write(*it, *at, text.as_bytes())?,
                (OnFile::Truncate(size), (it, _)) => guest.truncate(it.node, *size)?,
                (OnFile::Xattr((name, value)), (it, _)) => {
                    guest.change_xattr(it.node, name, *value)?
                }
                (OnFile::Name(_), (_, false)) => {}
                (OnFile::Name(path), (it, is_unnamed)) => {
                    guest.link_node(it.node, path)?;
                    *is_unnamed = false;
                }
                (OnFile::Close, _) => guest.close(files.remove(index.index(files.len())).0),
            },
            Self::Mkdir(path) => guest.mkdir(path).map(drop)?,
            Self::Symlink(path) => guest.symlink(DANGLING, path).map(drop)?,
            Self::Link(old, new) => guest.link(old, new).map(drop)?,
            Self::Rename(old, new, how) => guest.rename_with(old, new, *how)?,
            Self::Unlink(path) => guest.unlink(path)?,
            Self::Rmdir(path) => guest.rmdir(path)?,
            Self::Chmod(path, mode) => guest.chmod(path, *mode)?,
            Self::Xattr(path, (name, value)) => {
                let node = guest.node(path)?;
                guest.change_xattr(node, name, *value)?;
            }
        }
        Ok(())
    }

    pub(super) fn perform(&self, plain: &Rig, files: &mut Files<OwnedFd>) -> Result<()> {
        let at = |path: &str| plain.host(path);
        let open = |path, flags| sys::open(at(path), OFlags::RDWR | flags, 0o600.into());
        match self {
            Self::Create(path) => files.push((open(path, OFlags::CREATE | OFlags::EXCL)?, false)),
            Self::Tmpfile(path) => files.push((open(path, OFlags::TMPFILE)?, true)),
            Self::Open(path, flags) => files.push((open(path, *flags)?, false)),
            Self::OnFile(..) if files.is_empty() => {}
            Self::OnFile(index, what) => match (what, index.get_mut(files)) {
                (OnFile::Write(at, text), (it, _)) => pwrite(it, text.as_bytes(), *at).map(drop)?,
                (OnFile::Truncate(size), (it, _)) => sys::ftruncate(it, *size)?,
                (OnFile::Xattr((name, None)), (it, _)) => sys::fremovexattr(it, *name)?,
                (OnFile::Xattr((name, Some((value, flags)))), (it, _)) => {
                    sys::fsetxattr(it, *name, value, *flags)?
                }
                (OnFile::Name(_), (_, false)) => {}
                (OnFile::Name(path), (it, is_unnamed)) => {
                    let file = format!("/proc/self/fd/{}", it.as_raw_fd());
                    sys::linkat(CWD, file, CWD, at(path), AtFlags::SYMLINK_FOLLOW)?;
                    *is_unnamed = false;
                }
                (OnFile::Close, _) => drop(files.remove(index.index(files.len()))),
            },
            Self::Mkdir(path) => {
                sys::mkdir(at(path), 0o755.into()).map(|()| plain.chmod(path, 0o755))?
            }
            Self::Symlink(path) => sys::symlink(DANGLING, at(path))?,
            Self::Link(old, new) => sys::linkat(CWD, at(old), CWD, at(new), AtFlags::empty())?,
            Self::Rename(old, new, how) => sys::renameat_with(CWD, at(old), CWD, at(new), *how)?,
            Self::Unlink(path) => sys::unlink(at(path))?,
            Self::Rmdir(path) => sys::rmdir(at(path))?,
            Self::Chmod(path, mode) => sys::chmod(at(path), (*mode).into())?,
            Self::Xattr(path, (name, None)) => sys::lremovexattr(at(path), *name)?,
            Self::Xattr(path, (name, Some((value, flags)))) => {
                sys::lsetxattr(at(path), *name, value, *flags)?
            }
        }
        Ok(())
    }

    /// Merges errors that differ only because a real guest's kernel would have answered by itself:
    /// it follows links, and checks a new link's name before its source.
    pub(super) fn blur(&self, errno: Errno) -> Errno {
        match (self, errno) {
            (_, Errno::NOTDIR)
            | (Self::Open(..), Errno::INVAL)
            | (Self::Chmod(..), Errno::OPNOTSUPP) => Errno::NOENT,
            (Self::Link(..), Errno::PERM) => Errno::EXIST,
            _ => errno,
        }
    }
}
