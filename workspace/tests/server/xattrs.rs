//! Extended attributes, beyond what the model compares.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;

use keiki_workspace::Mode;
use rustix::fs::{fgetxattr, flistxattr};
use rustix::io::Errno;

use crate::rig::*;
use crate::wire::*;

/// Those in the `user` namespace.
pub(crate) fn on_host(file: impl AsFd) -> BTreeMap<String, Vec<u8>> {
    let (mut names, mut value) = ([0; 4096], [0; 4096]);
    let len = flistxattr(&file, &mut names).unwrap();
    let names = str::from_utf8(&names[..len]).unwrap().split('\0');
    let get = |name: &str| {
        let len = fgetxattr(&file, name, &mut value).unwrap();
        (name.into(), value[..len].to_vec())
    };
    names
        .filter(|it| it.starts_with("user."))
        .map(get)
        .collect()
}

#[test]
fn only_user_attributes_are_set_and_only_write_through_reaches_the_host() {
    for mode in WRITABLE {
        let rig = Rig::new(&["file"]);
        let mut guest = rig.mount(mode);
        let node = guest.node("file").unwrap();
        for (name, len, errno) in [
            ("security.capability", 20, Errno::OPNOTSUPP),
            ("system.posix_acl_access", 4, Errno::OPNOTSUPP),
            ("trusted.overlay.opaque", 1, Errno::OPNOTSUPP),
            ("user.", 1, Errno::INVAL),
            (&format!("user.{}", "n".repeat(251)), 1, Errno::RANGE),
            ("user.large", 64 << 10, Errno::NOSPC),
            ("user.larger", (64 << 10) + 1, Errno::TOOBIG),
        ] {
            assert_eq!(
                guest.set_xattr(node, name, &vec![0; len]),
                Err(errno),
                "{name}"
            );
        }
        assert_eq!(guest.server.changes(), 0);
        guest.set_xattr(node, "user.note", b"noted").unwrap();
        let stored = on_host(File::open(rig.host("file")).unwrap());
        assert_eq!(stored.len(), usize::from(mode == Mode::WriteThrough));
    }
}

#[test]
fn a_guest_can_ask_how_much_room_it_needs() {
    let rig = Rig::new(&["file"]);
    let mut guest = rig.mount(Mode::Copy);
    let node = guest.node("file").unwrap();
    guest.set_xattr(node, "user.note", b"noted").unwrap();
    let mut get = |room| guest.call(GETXATTR, node, body().u32(room).u32(0).string("user.note"));
    assert_eq!(u32_at(&get(0).unwrap(), 0), 5);
    assert_eq!(get(4), Err(Errno::RANGE));
    assert_eq!(get(5).unwrap(), b"noted");
}
