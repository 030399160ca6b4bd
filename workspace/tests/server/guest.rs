//! A stand-in for the guest's driver, with no caches.

use std::collections::BTreeMap;

use keiki_workspace::Server;
use rustix::fs::{FileType, OFlags, RenameFlags, XattrFlags};
use rustix::io::{Errno, Result};

use crate::wire::*;

pub(crate) const ROOT: u64 = 1;
/// The user and the group that `chown` gives a file to.
pub(crate) const STRANGER: (u32, u32) = (77, 88);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stat {
    pub(crate) number: u64,
    pub(crate) size: u64,
    pub(crate) blocks: u64,
    pub(crate) modified: (u64, u32),
    pub(crate) changed: (u64, u32),
    pub(crate) mode: u32,
    pub(crate) links: u32,
    pub(crate) owner: (u32, u32),
}

impl Stat {
    pub(crate) fn parse(attr: &[u8]) -> Self {
        Self {
            number: u64_at(attr, 0),
            size: u64_at(attr, 8),
            blocks: u64_at(attr, 16),
            modified: (u64_at(attr, 32), u32_at(attr, 52)),
            changed: (u64_at(attr, 40), u32_at(attr, 56)),
            mode: u32_at(attr, 60),
            links: u32_at(attr, 64),
            owner: (u32_at(attr, 68), u32_at(attr, 72)),
        }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub(crate) fn permissions(&self) -> u32 {
        self.mode & 0o7777
    }
}

/// An open file or directory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Open {
    pub(crate) node: u64,
    pub(crate) handle: u64,
}

#[derive(Debug)]
pub(crate) struct Dirent {
    pub(crate) name: String,
    pub(crate) number: u64,
    pub(crate) next: u64,
}

pub(crate) struct Guest {
    pub(crate) server: Server,
    /// Every request sent, if there is a list to add them to.
    pub(crate) transcript: Option<Vec<Vec<u8>>>,
    /// The user and the group that send them.
    pub(crate) caller: (u32, u32),
    pub(crate) lookups: BTreeMap<u64, u64>,
}

impl Guest {
    pub(crate) fn new(server: Server) -> Self {
        Self {
            server,
            transcript: None,
            caller: (0, 0),
            lookups: BTreeMap::new(),
        }
    }

    fn send(&mut self, mut request: Vec<u8>, capacity: usize) -> Vec<u8> {
        request[24..28].copy_from_slice(&self.caller.0.to_ne_bytes());
        request[28..32].copy_from_slice(&self.caller.1.to_ne_bytes());
        let reply = exchange(&mut self.server, &request, capacity);
        if let Some(transcript) = &mut self.transcript {
            transcript.push(request);
        }
        reply
    }

    fn call_for(&mut self, room: usize, opcode: u32, node: u64, body: Body) -> Result<Vec<u8>> {
        let reply = self.send(body.into_request(opcode, node), OUT_HEADER_BYTES + room);
        assert_eq!(
            (u32_at(&reply, 0) as usize, u64_at(&reply, 8)),
            (reply.len(), UNIQUE)
        );
        match u32_at(&reply, 4).cast_signed() {
            0 => Ok(reply[OUT_HEADER_BYTES..].to_vec()),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }

    pub(crate) fn call(&mut self, opcode: u32, node: u64, body: Body) -> Result<Vec<u8>> {
        self.call_for(4096, opcode, node, body)
    }

    fn take_entry(&mut self, entry: &[u8]) -> Result<u64> {
        let node = u64_at(entry, 0);
        if node == 0 {
            return Err(Errno::NOENT);
        }
        *self.lookups.entry(node).or_default() += 1;
        Ok(node)
    }

    /// Sends a request whose last argument is `path`'s last name to `path`'s directory.
    fn call_at(&mut self, opcode: u32, path: &str, body: Body) -> Result<Vec<u8>> {
        let (parent, name) = self.parent(path)?;
        self.call(opcode, parent, body.string(name))
    }

    fn make(&mut self, opcode: u32, path: &str, body: Body) -> Result<u64> {
        let entry = self.call_at(opcode, path, body)?;
        self.take_entry(&entry)
    }

    pub(crate) fn parent<'a>(&mut self, path: &'a str) -> Result<(u64, &'a str)> {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.node(directory)?, name))
    }

    pub(crate) fn lookup(&mut self, parent: u64, name: &str) -> Result<u64> {
        let entry = self.call(LOOKUP, parent, body().string(name))?;
        self.take_entry(&entry)
    }

    pub(crate) fn node(&mut self, path: &str) -> Result<u64> {
        path.split_terminator('/')
            .try_fold(ROOT, |parent, name| self.lookup(parent, name))
    }

    /// Gives back every inode, as under memory pressure.
    pub(crate) fn forget_all(&mut self) {
        let mut batch = body().u32(self.lookups.len() as u32).u32(0);
        for (node, lookups) in std::mem::take(&mut self.lookups) {
            batch = batch.u64(node).u64(lookups);
        }
        assert_eq!(self.send(batch.into_request(BATCH_FORGET, 0), 0), b"");
    }

    pub(crate) fn getattr(&mut self, node: u64) -> Result<Stat> {
        Ok(Stat::parse(
            &self.call(GETATTR, node, body().zeros(16))?[16..],
        ))
    }

    pub(crate) fn stat(&mut self, path: &str) -> Result<Stat> {
        let node = self.node(path)?;
        self.getattr(node)
    }

    pub(crate) fn setattr(
        &mut self,
        node: u64,
        valid: u32,
        size: u64,
        time: (u64, u32),
        mode: u32,
    ) -> Result<()> {
        let request = body()
            .u32(valid)
            .zeros(12)
            .u64(size)
            .zeros(16)
            .u64(time.0)
            .zeros(12);
        let request = request
            .u32(time.1)
            .zeros(4)
            .u32(mode)
            .zeros(4)
            .u32(STRANGER.0)
            .u32(STRANGER.1)
            .zeros(4);
        self.call(SETATTR, node, request).map(drop)
    }

    pub(crate) fn chmod(&mut self, path: &str, mode: u32) -> Result<()> {
        let node = self.node(path)?;
        self.setattr(node, 1, 0, (0, 0), mode)
    }

    pub(crate) fn chown(&mut self, path: &str) -> Result<()> {
        let node = self.node(path)?;
        self.setattr(node, 2 | 4, 0, (0, 0), 0)
    }

    pub(crate) fn truncate(&mut self, node: u64, size: u64) -> Result<()> {
        self.setattr(node, 8, size, (0, 0), 0)
    }

    pub(crate) fn set_modified(&mut self, path: &str, time: (u64, u32)) -> Result<()> {
        let node = self.node(path)?;
        self.setattr(node, 32, 0, time, 0)
    }

    pub(crate) fn mkdir(&mut self, path: &str) -> Result<u64> {
        self.make(MKDIR, path, body().u32(0o755).u32(0))
    }

    pub(crate) fn mknod(&mut self, path: &str, mode: u32) -> Result<u64> {
        self.make(MKNOD, path, body().u32(mode).zeros(12))
    }

    pub(crate) fn link(&mut self, old: &str, new: &str) -> Result<u64> {
        let node = self.node(old)?;
        self.link_node(node, new)
    }

    pub(crate) fn link_node(&mut self, node: u64, path: &str) -> Result<u64> {
        self.make(LINK, path, body().u64(node))
    }

    pub(crate) fn symlink(&mut self, target: &str, path: &str) -> Result<u64> {
        let (parent, name) = self.parent(path)?;
        let entry = self.call(SYMLINK, parent, body().string(name).string(target))?;
        self.take_entry(&entry)
    }

    pub(crate) fn readlink(&mut self, path: &str) -> Result<Vec<u8>> {
        let node = self.node(path)?;
        self.call(READLINK, node, body())
    }

    pub(crate) fn unlink(&mut self, path: &str) -> Result<()> {
        self.call_at(UNLINK, path, body()).map(drop)
    }

    pub(crate) fn rmdir(&mut self, path: &str) -> Result<()> {
        self.call_at(RMDIR, path, body()).map(drop)
    }

    pub(crate) fn rename(&mut self, old: &str, new: &str) -> Result<()> {
        self.rename_with(old, new, RenameFlags::empty())
    }

    pub(crate) fn rename_with(&mut self, old: &str, new: &str, flags: RenameFlags) -> Result<()> {
        let ((from, old), (to, new)) = (self.parent(old)?, self.parent(new)?);
        let request = body()
            .u64(to)
            .u32(flags.bits())
            .u32(0)
            .string(old)
            .string(new);
        self.call(RENAME2, from, request).map(drop)
    }

    pub(crate) fn create(&mut self, path: &str, mode: u32) -> Result<Open> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL;
        let request = body().u32(flags.bits()).u32(libc::S_IFREG | mode).zeros(8);
        let reply = self.call_at(CREATE, path, request)?;
        self.take_created(&reply)
    }

    pub(crate) fn tmpfile(&mut self, directory: &str, mode: u32) -> Result<Open> {
        let (node, flags) = (self.node(directory)?, OFlags::RDWR | OFlags::TMPFILE);
        let request = body().u32(flags.bits()).u32(libc::S_IFREG | mode).zeros(8);
        let reply = self.call(TMPFILE, node, request.string("/"))?;
        self.take_created(&reply)
    }

    fn take_created(&mut self, reply: &[u8]) -> Result<Open> {
        Ok(Open {
            node: self.take_entry(reply)?,
            handle: u64_at(reply, ENTRY_BYTES),
        })
    }

    /// Sets an extended attribute or, given no value, removes it.
    pub(crate) fn change_xattr(
        &mut self,
        node: u64,
        name: &str,
        value: Option<(&[u8], XattrFlags)>,
    ) -> Result<()> {
        let Some((value, flags)) = value else {
            return self.call(REMOVEXATTR, node, body().string(name)).map(drop);
        };
        let request = body().u32(value.len() as u32).u32(flags.bits());
        self.call(SETXATTR, node, request.string(name).bytes(value))
            .map(drop)
    }

    pub(crate) fn set_xattr(&mut self, node: u64, name: &str, value: &[u8]) -> Result<()> {
        self.change_xattr(node, name, Some((value, XattrFlags::empty())))
    }

    pub(crate) fn xattrs(&mut self, node: u64) -> Result<BTreeMap<String, Vec<u8>>> {
        let room = || body().u32(4096).u32(0);
        let names = String::from_utf8(self.call(LISTXATTR, node, room())?).unwrap();
        let get = |name: &str| Ok((name.into(), self.call(GETXATTR, node, room().string(name))?));
        names.split_terminator('\0').map(get).collect()
    }

    pub(crate) fn open_node(&mut self, node: u64, flags: OFlags) -> Result<Open> {
        let handle = u64_at(&self.call(OPEN, node, body().u32(flags.bits()).u32(0))?, 0);
        Ok(Open { node, handle })
    }

    pub(crate) fn open(&mut self, path: &str, flags: OFlags) -> Result<Open> {
        let node = self.node(path)?;
        self.open_node(node, flags)
    }

    pub(crate) fn call_on(&mut self, opcode: u32, open: Open, rest: &[u64]) -> Result<Vec<u8>> {
        let request = rest
            .iter()
            .fold(body().u64(open.handle), |body, &it| body.u64(it));
        self.call(opcode, open.node, request)
    }

    pub(crate) fn close(&mut self, open: Open) {
        self.call_on(RELEASE, open, &[0, 0]).unwrap();
    }

    fn receive(&mut self, opcode: u32, open: Open, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.call_for(len, opcode, open.node, transfer(open, offset, len))
    }

    pub(crate) fn read(&mut self, open: Open, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.receive(READ, open, offset, len)
    }

    pub(crate) fn write(&mut self, open: Open, offset: u64, bytes: &[u8]) -> Result<()> {
        let reply = self.call(
            WRITE,
            open.node,
            transfer(open, offset, bytes.len()).bytes(bytes),
        )?;
        assert_eq!(u32_at(&reply, 0) as usize, bytes.len());
        Ok(())
    }

    /// The whole of a small text file.
    pub(crate) fn get(&mut self, path: &str) -> Result<String> {
        let open = self.open(path, OFlags::RDONLY)?;
        let bytes = self.read(open, 0, 64 << 10);
        self.close(open);
        Ok(String::from_utf8(bytes?).unwrap())
    }

    /// Does what a shell's `>` does.
    pub(crate) fn put(&mut self, path: &str, text: &str) -> Result<()> {
        let open = match self.open(path, OFlags::WRONLY | OFlags::TRUNC) {
            Err(Errno::NOENT) => self.create(path, 0o644),
            other => other,
        }?;
        let written = self.write(open, 0, text.as_bytes());
        self.close(open);
        written
    }

    pub(crate) fn opendir(&mut self, path: &str) -> Result<Open> {
        let node = self.node(path)?;
        let handle = u64_at(&self.call(OPENDIR, node, body().zeros(8))?, 0);
        Ok(Open { node, handle })
    }

    /// One page of `READDIR` or `READDIRPLUS`.
    pub(crate) fn page(&mut self, opcode: u32, open: Open, offset: u64) -> Result<Vec<Dirent>> {
        let reply = self.receive(opcode, open, offset, 4096)?;
        let (mut rest, mut page) = (reply.as_slice(), Vec::new());
        while !rest.is_empty() {
            if opcode == READDIRPLUS {
                self.take_entry(rest).ok();
                rest = &rest[ENTRY_BYTES..];
            }
            let len = u32_at(rest, 16) as usize;
            page.push(Dirent {
                name: String::from_utf8_lossy(&rest[24..][..len]).into(),
                number: u64_at(rest, 0),
                next: u64_at(rest, 8),
            });
            rest = &rest[24 + len.next_multiple_of(8)..];
        }
        Ok(page)
    }

    /// A directory's names in order, without the dots.
    pub(crate) fn list(&mut self, path: &str) -> Result<Vec<String>> {
        let open = self.opendir(path)?;
        let mut entries = self.page(READDIRPLUS, open, 0)?;
        loop {
            match self.page(READDIRPLUS, open, entries.last().unwrap().next)? {
                page if page.is_empty() => break,
                page => entries.extend(page),
            }
        }
        self.close(open);
        let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
        assert_eq!(names.drain(..2).as_slice(), [".", ".."]);
        names.sort();
        Ok(names)
    }
}

fn transfer(open: Open, offset: u64, len: usize) -> Body {
    body()
        .u64(open.handle)
        .u64(offset)
        .u32(len as u32)
        .zeros(20)
}
