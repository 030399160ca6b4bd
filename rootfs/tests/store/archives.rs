//! Makes archives with the `tar` crate's headers, but with names that it would refuse.

use tar::{EntryType, Header};

#[derive(Clone, Default)]
pub(crate) struct Tar(pub(crate) Vec<u8>);

pub(crate) fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(1000);
    header
}

impl Tar {
    pub(crate) fn raw(mut self, mut header: Header, data: &[u8]) -> Self {
        header.set_cksum();
        self.0.extend_from_slice(header.as_bytes());
        self.0.extend_from_slice(data);
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub(crate) fn entry(mut self, mut of: Header, name: &[u8], link: &[u8], data: &[u8]) -> Self {
        let fields = of.as_old_mut();
        for (kind, text, field) in [
            (EntryType::GNULongName, name, &mut fields.name),
            (EntryType::GNULongLink, link, &mut fields.linkname),
        ] {
            match field.get_mut(..text.len()) {
                Some(start) => start.copy_from_slice(text),
                None => self = self.raw(header(kind, 0, text.len() as u64), text),
            }
        }
        self.raw(of, data)
    }

    /// Records for the next entry.
    pub(crate) fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let record = |(key, value): &(&str, &[u8])| {
            let start = format!("{:08} {key}=", 11 + key.len() + value.len());
            [start.as_bytes(), value, b"\n"].concat()
        };
        let body = Vec::from_iter(records.iter().flat_map(record));
        self.raw(header(EntryType::XHeader, 0, body.len() as u64), &body)
    }

    pub(crate) fn file_with(self, name: impl AsRef<[u8]>, mode: u32, data: &[u8]) -> Self {
        let header = header(EntryType::Regular, mode, data.len() as u64);
        self.entry(header, name.as_ref(), b"", data)
    }

    pub(crate) fn file(self, name: impl AsRef<[u8]>, text: &str) -> Self {
        self.file_with(name, 0o644, text.as_bytes())
    }

    pub(crate) fn dir(self, name: &str, mode: u32) -> Self {
        let header = header(EntryType::Directory, mode, 0);
        self.entry(header, name.as_bytes(), b"", b"")
    }

    pub(crate) fn symlink(self, name: &str, target: &str) -> Self {
        let header = header(EntryType::Symlink, 0o777, 0);
        self.entry(header, name.as_bytes(), target.as_bytes(), b"")
    }

    pub(crate) fn link(self, name: &str, target: &str) -> Self {
        let header = header(EntryType::Link, 0o644, 0);
        self.entry(header, name.as_bytes(), target.as_bytes(), b"")
    }

    pub(crate) fn special(self, name: &str, kind: EntryType, major: u32, minor: u32) -> Self {
        let mut header = header(kind, 0o640, 0);
        header.set_device_major(major).unwrap();
        header.set_device_minor(minor).unwrap();
        self.entry(header, name.as_bytes(), b"", b"")
    }

    /// A file of `size` bytes that is a hole but for `end`.
    pub(crate) fn sparse(self, name: &str, size: u64, end: &str) -> Self {
        let map = format!("{},{}", size - end.len() as u64, end.len());
        self.pax(&[
            ("GNU.sparse.size", size.to_string().as_bytes()),
            ("GNU.sparse.numblocks", b"1"),
            ("GNU.sparse.map", map.as_bytes()),
        ])
        .file(name, end)
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        [&self.0[..], &[0; 1024]].concat()
    }
}

pub(crate) fn tar() -> Tar {
    Tar::default()
}

/// `user::rw-,user:70000:r--,group::r--,mask::r--,other::---`, as Linux stores it.
pub(crate) const ACL: &[u8] = b"\x02\0\0\0\x01\0\x06\0\xff\xff\xff\xff\x02\0\x04\0\x70\x11\x01\0\
    \x04\0\x04\0\xff\xff\xff\xff\x10\0\x04\0\xff\xff\xff\xff\x20\0\0\0\xff\xff\xff\xff";

/// One of everything that a layer can hold.
pub(crate) fn tricky() -> Tar {
    let acl = b"user::rw-,group::r--,other::---,user:ann:r--:70000,mask::r--";
    let long = format!("{0}/{0}", "n".repeat(255));
    tar()
        .dir("./", 0o751)
        .dir("tmp/", 0o1777)
        .pax(&[
            ("uid", b"3000000"),
            ("gid", b"70000"),
            ("mtime", b"1700000000.123456789"),
            ("SCHILY.xattr.user.a%3Db", b"line\n\0\xff"),
            ("SCHILY.xattr.user.empty", b""),
            ("SCHILY.xattr.trusted.t", b"t"),
            ("SCHILY.xattr.security.s", &[7; 9000]),
            ("SCHILY.xattr.trusted.overlay.redirect", b"/etc"),
            ("SCHILY.xattr.com.apple.quarantine", b"q"),
        ])
        .file_with("bin/su", 0o6755, &b"su".repeat(3000))
        .link("bin/sudo", "./bin/su")
        .pax(&[("SCHILY.acl.access", acl), ("mtime", b"-1.25")])
        .file_with("acl", 0o640, b"")
        .file(b"caf\xe9\n", "latin")
        .file(&long, "long")
        .symlink("far", &long)
        .symlink("farthest", &"x/".repeat(2047))
        .sparse("holes", 100_000, "end")
        .special("dev/big", EntryType::Char, 4095, 70_000)
        .special("dev/disk", EntryType::Block, 8, 1)
        .special("dev/pipe", EntryType::Fifo, 0, 0)
        .special("dev/whiteout", EntryType::Char, 0, 0)
        .file(format!("tmp/.wh.{}", "w".repeat(255)), "")
        .file("bin/.wh..wh..opq", "")
}
