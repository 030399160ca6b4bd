//! The guest's files, at any path.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;

use keiki_sandbox::{Error, FileChange, FileKind, Result};

use crate::fixture::{pattern, sandbox, sh};

crate::tests![
    a_large_file_streams_both_ways_and_a_reader_may_give_up,
    files_are_described_listed_moved_and_removed_with_the_users_rights,
    a_watch_reports_changes_in_new_directories_too,
];

#[track_caller]
fn kind<T>(result: Result<T>) -> ErrorKind {
    match result {
        Err(Error::GuestFile { source, .. }) => source.kind(),
        other => panic!("{:?}", other.err()),
    }
}

fn a_large_file_streams_both_ways_and_a_reader_may_give_up() {
    let (mut sandbox, bytes) = (sandbox(), pattern(6_000_001));
    let mut files = sandbox.files();
    let mut writer = files.create("/tmp/new/large").unwrap();
    bytes
        .chunks(700_001)
        .for_each(|it| writer.write_all(it).unwrap());
    writer.finish().unwrap();
    assert!(files.read("/tmp/new/large", u64::MAX).unwrap() == bytes);

    let mut piece = [0; 10];
    files
        .open("/tmp/new/large", 5000)
        .unwrap()
        .read_exact(&mut piece)
        .unwrap();
    assert_eq!(piece, bytes[5000..5010]);
    assert!(
        files
            .read("/dev/zero", 100)
            .unwrap_err()
            .to_string()
            .contains("over 100 bytes")
    );
    assert_eq!(
        kind(files.write("/dev/full", &bytes)),
        ErrorKind::StorageFull
    );
    sh(
        &mut sandbox,
        "while pgrep -x exe >/dev/null; do sleep 0.05; done",
    );
}

fn files_are_described_listed_moved_and_removed_with_the_users_rights() {
    let mut sandbox = sandbox();
    sh(
        &mut sandbox,
        "mkdir -p /tmp/t/a/deep; cd /tmp/t; echo hi >a/f; chmod 750 a/f; ln -s a/f link
        touch -d @1000000000 a/f \"$(printf 'odd\\n\\377')\"; mkfifo /tmp/fifo",
    );
    let mut files = sandbox.files();
    let file = files.stat("/tmp/t/a/f").unwrap();
    assert_eq!(
        (file.kind, file.bytes, file.mode, file.uid),
        (FileKind::File, 3, 0o750, 1000)
    );
    assert_eq!(
        file.modified
            .duration_since(std::time::UNIX_EPOCH)
            .unwrap()
            .as_secs(),
        1_000_000_000
    );
    assert_eq!(
        files.stat("/tmp/t/link").unwrap().target.unwrap(),
        Path::new("a/f")
    );
    let mut names = |depth| {
        Vec::from_iter(
            files
                .list("/tmp/t", depth)
                .unwrap()
                .map(|it| it.unwrap().path.to_string_lossy().replace("/tmp/t/", "")),
        )
    };
    assert_eq!(names(0), ["a", "link", "odd\n\u{fffd}"]);
    assert_eq!(names(1), ["a", "a/deep", "a/f", "link", "odd\n\u{fffd}"]);

    // The workspace is another file system, and where relative paths start.
    files.rename("/tmp/t", "moved/here").unwrap();
    assert_eq!(
        files.read("/workspace/moved/here/link", 9).unwrap(),
        b"hi\n"
    );
    assert_eq!(
        files.stat("moved/here/a/f").unwrap().modified,
        file.modified
    );
    assert_eq!(kind(files.stat("/tmp/t")), ErrorKind::NotFound);
    assert_eq!(kind(files.read("moved", 9)), ErrorKind::IsADirectory);
    files.remove("moved").unwrap();
    assert_eq!(kind(files.remove("moved")), ErrorKind::NotFound);
    assert_eq!(files.read("/tmp/fifo", 9).unwrap(), b"");

    assert_eq!(
        kind(files.write("/etc/own", "x")),
        ErrorKind::PermissionDenied
    );
    files.user("root").write("/etc/own", "x").unwrap();
    assert_eq!(sh(&mut sandbox, "stat -c '%U %s' /etc/own"), "root 1\n");
}

fn a_watch_reports_changes_in_new_directories_too() {
    let mut sandbox = sandbox();
    assert_eq!(
        kind(sandbox.files().watch("/tmp/w", 0)),
        ErrorKind::NotFound
    );
    sandbox.files().make_directory("/tmp/w").unwrap();
    let mut watch = sandbox.files().watch("/tmp/w", u32::MAX).unwrap();
    let stopped = sandbox.files().watch("/tmp/w", 0).unwrap();
    stopped.stop(&mut sandbox);

    use FileChange::{Attributes, Created, Moved, Removed, Written};
    for (script, expected) in [
        ("mkdir -p a/b", &[(Created, "a"), (Created, "a/b")][..]),
        ("echo hi >a/b/f", &[(Created, "a/b/f"), (Written, "a/b/f")]),
        ("chmod 600 a/b/f", &[(Attributes, "a/b/f")]),
        ("mv a/b/f g", &[(Moved, "a/b/f"), (Created, "g")]),
        (
            "rm g; rmdir a/b a $PWD",
            &[
                (Removed, "g"),
                (Removed, "a/b"),
                (Removed, "a"),
                (Removed, ""),
            ],
        ),
    ] {
        sh(&mut sandbox, &format!("cd /tmp/w; {script}"));
        for (change, name) in expected {
            // What appears in a directory that is itself new may be reported twice.
            let mut events = std::iter::from_fn(|| watch.next(&mut sandbox, None).unwrap());
            let event = events
                .find(|it| *name == "a/b" || !it.path.ends_with("b"))
                .unwrap();
            assert_eq!(
                (event.change, event.path),
                (*change, Path::new("/tmp/w").join(name))
            );
        }
    }
    assert!(watch.next(&mut sandbox, None).unwrap().is_none() && watch.is_over());
}
