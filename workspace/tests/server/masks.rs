//! Secrets stay on the host, whatever the guest does with their names.

use std::fs;
use std::process::Command;

use keiki_workspace::{Binding, Masks, Mode, Side, Treatment};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use rustix::fs::{FileType, OFlags, RenameFlags, XattrFlags, setxattr};
use rustix::io::Errno;

use crate::confinement::{attempts, creations};
use crate::guest::Guest;
use crate::review::{changed_paths, read, review};
use crate::rig::*;
use crate::snapshot::Snapshot;

const STAND_IN: &str = "KEY=masked-by-keiki\n";
const SECRETS: [&str; 6] = [
    ".env",
    "app/.env",
    "app/.ssh/id",
    "etc/keys/vault",
    "etc/private/file",
    ".git/config",
];

fn secret_text() -> String {
    format!("KEY={SECRET}\n")
}

fn project() -> Rig {
    let rig = Rig::new(&[&SECRETS[..], &["spare", "open/file"]].concat());
    for path in SECRETS {
        fs::write(rig.host(path), secret_text()).unwrap();
    }
    rig
}

fn masked(rig: &Rig, mode: Mode) -> Binding {
    let mut masks = Masks::stock();
    masks.add("etc/keys/vault").unwrap();
    masks.add("/etc/private/").unwrap();
    masks.exempt("open/samples").unwrap();
    Binding {
        masks,
        ..rig.binding(mode)
    }
}

fn report(guest: &Guest) -> Vec<(String, Treatment)> {
    let all = guest.server.masked().into_iter();
    all.map(|it| (String::from_utf8(it.path).unwrap(), it.treatment))
        .collect()
}

/// The text of every file that the guest can reach from `path`.
fn everything(guest: &mut Guest, path: &str) -> String {
    if guest.stat(path).unwrap().kind() != FileType::Directory {
        return guest.get(path).unwrap();
    }
    let names = guest.list(path).unwrap().into_iter();
    let paths = names.map(|name| format!("{path}/{name}"));
    paths
        .map(|it| everything(guest, it.trim_start_matches('/')))
        .collect()
}

#[test]
fn files_are_masked_directories_are_hidden_and_both_are_reported() {
    for mode in MODES {
        let rig = project();
        setxattr(
            rig.host(".env"),
            "user.key",
            SECRET.as_bytes(),
            XattrFlags::empty(),
        )
        .unwrap();
        let mut guest = serve(masked(&rig, mode));
        assert_eq!(guest.get(".env").unwrap(), STAND_IN);
        let node = guest.node(".env").unwrap();
        assert_eq!(guest.getattr(node).unwrap().size, STAND_IN.len() as u64);
        assert!(guest.xattrs(node).unwrap().is_empty());
        assert_eq!(guest.list("etc").unwrap(), ["keys"]);
        assert_eq!(guest.get("app/.ssh/id"), Err(Errno::NOENT));
        let expected = [
            (".env", Treatment::Masked),
            ("app/.ssh", Treatment::Hidden),
            ("etc/private", Treatment::Hidden),
        ];
        assert_eq!(report(&guest), expected.map(|it| (it.0.into(), it.1)));
    }
}

#[test]
fn a_tracked_file_is_shown_until_the_host_changes_it() {
    let rig = Rig::new(&[]);
    fs::write(rig.host(".env"), "KEY=committed\n").unwrap();
    for arguments in [["init", "-q"], ["add", ".env"]] {
        let mut git = Command::new("git");
        git.env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap());
        assert!(
            git.current_dir(rig.host(""))
                .args(arguments)
                .status()
                .unwrap()
                .success()
        );
    }
    let mut guest = serve(masked(&rig, Mode::Copy));
    let file = guest.open(".env", OFlags::RDONLY).unwrap();
    assert_eq!(guest.read(file, 0, 99).unwrap(), b"KEY=committed\n");
    assert_eq!(report(&guest), [(".env".into(), Treatment::Tracked)]);
    fs::write(rig.host(".env"), secret_text()).unwrap();
    assert_eq!(guest.read(file, 0, 99).unwrap(), STAND_IN.as_bytes());
    assert_eq!(report(&guest), [(".env".into(), Treatment::Masked)]);
}

#[test]
fn a_file_too_large_to_parse_is_replaced_whole() {
    let rig = Rig::new(&[]);
    fs::write(rig.host(".env"), secret_text().repeat(1 << 16)).unwrap();
    let mut guest = serve(masked(&rig, Mode::Copy));
    assert_eq!(guest.get(".env").unwrap(), "# masked-by-keiki\n");
}

#[test]
fn write_through_refuses_to_change_or_uncover_a_secret() {
    let rig = project();
    let before = survey(&rig.host(""));
    let mut guest = serve(masked(&rig, Mode::WriteThrough));
    for path in [".env", "etc/keys/vault"] {
        assert_eq!(attempts(&mut guest, path, "spare"), [Some(Errno::PERM); 11]);
    }
    for path in ["app/.ssh", "etc/private"] {
        assert_eq!(creations(&mut guest, path, "spare"), [Some(Errno::PERM); 6]);
    }
    let (plain, exchange) = (RenameFlags::empty(), RenameFlags::EXCHANGE);
    for (from, to, how) in [
        ("etc", "moved", plain),
        ("etc/keys", "moved", plain),
        ("app", "open/samples", plain),
        ("app", "open", exchange),
        ("app", "etc", exchange),
        ("spare", "etc", exchange),
    ] {
        assert_eq!(
            guest.rename_with(from, to, how),
            Err(Errno::PERM),
            "{from} to {to}"
        );
    }
    assert_eq!(survey(&rig.host("")), before);
    guest.rename("app", "moved").unwrap();
    assert_eq!(guest.get("moved/.env").unwrap(), STAND_IN);
}

#[test]
fn the_guest_reads_its_own_secret_file_until_the_host_changes_it() {
    let rig = Rig::new(&["directory/file"]);
    let mut guest = serve(masked(&rig, Mode::WriteThrough));
    guest.put("directory/.env", "KEY=first\n").unwrap();
    guest.put("draft", "KEY=own\n").unwrap();
    guest.rename("draft", "directory/.env").unwrap();
    guest.rename("directory", "moved").unwrap();
    Snapshot::take(&mut guest, &rig, &[]).resume(
        &mut guest,
        &rig,
        masked(&rig, Mode::WriteThrough),
    );
    let file = guest.open("moved/.env", OFlags::RDWR).unwrap();
    assert_eq!(guest.read(file, 0, 99).unwrap(), b"KEY=own\n");

    fs::write(rig.host("moved/.env"), secret_text()).unwrap();
    assert_eq!(guest.read(file, 0, 99).unwrap(), STAND_IN.as_bytes());
    assert_eq!(guest.write(file, 0, b"x"), Err(Errno::PERM));
}

#[test]
fn a_secret_that_the_host_adds_to_an_open_file_stays_out_once_the_file_is_replaced() {
    for mode in WRITABLE {
        for is_saved in [false, true] {
            let rig = Rig::new(&[]);
            fs::write(rig.host(".env"), "DEBUG=true\n").unwrap();
            let mut guest = serve(masked(&rig, mode));
            let file = guest.open(".env", OFlags::RDWR).unwrap();
            fs::write(rig.host(".env"), secret_text()).unwrap();
            // As an editor does, the host puts a new file in the old one's place.
            fs::write(rig.host("draft"), secret_text()).unwrap();
            fs::rename(rig.host("draft"), rig.host(".env")).unwrap();
            if is_saved {
                Snapshot::take(&mut guest, &rig, &[]);
            }
            let seen = guest.read(file, 0, 99).unwrap_or_default();
            assert_ne!(seen, secret_text().as_bytes(), "{mode} {is_saved}");
        }
    }
}

#[test]
fn changes_to_secrets_are_withheld_from_a_review() {
    let rig = project();
    let mut guest = serve(masked(&rig, Mode::Copy));
    let file = guest.open(".env", OFlags::RDWR).unwrap();
    guest
        .write(file, STAND_IN.len() as u64, b"MORE=1\n")
        .unwrap();
    assert_eq!(guest.get(".env").unwrap(), format!("{STAND_IN}MORE=1\n"));
    guest.unlink("etc/keys/vault").unwrap();
    guest.rename("app/.env", "moved").unwrap();
    guest.mkdir("app/.ssh").unwrap();
    guest.put("app/.ssh/id", "planted").unwrap();
    guest.put("open/.env", "KEY=own\n").unwrap();
    assert!(!rig.data_files().concat().contains(SECRET));

    let mut review = review(&mut guest, masked(&rig, Mode::Copy));
    assert_eq!(changed_paths(&mut review), ["open/.env"]);
    let withheld = [".env", "app/.env", "app/.ssh/id", "etc/keys/vault", "moved"];
    assert_eq!(review.withheld(), withheld.map(str::as_bytes));
    assert_eq!(read(&mut review, Side::After, "moved").unwrap(), STAND_IN);
    assert_eq!(read(&mut review, Side::Before, ".env").unwrap(), STAND_IN);
    assert_eq!(read(&mut review, Side::Before, "app/.ssh/id"), None);
}

#[test]
fn a_state_saved_without_masks_opens_no_way_around_them() {
    let rig = project();
    let mut guest = rig.mount(Mode::Copy);
    let [env, key] = [".env", "app/.ssh/id"].map(|it| guest.open(it, OFlags::RDONLY).unwrap());
    Snapshot::take(&mut guest, &rig, &[]).resume(&mut guest, &rig, masked(&rig, Mode::Copy));
    assert_eq!(guest.read(env, 0, 99).unwrap(), STAND_IN.as_bytes());
    assert_eq!(guest.read(key, 0, 99), Err(Errno::STALE));
}

/// A documented limit: nothing says what other names a file has.
#[test]
fn a_hard_link_of_the_hosts_is_masked_only_while_the_secret_name_is_known() {
    let rig = project();
    fs::hard_link(rig.host(".env"), rig.host("twin")).unwrap();
    let mut guest = serve(masked(&rig, Mode::Copy));
    assert_eq!(guest.get("twin").unwrap(), secret_text());
    guest.node(".env").unwrap();
    assert_eq!(guest.get("twin").unwrap(), STAND_IN);
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn no_moves_or_links_reveal_a_secret(mode in select(&WRITABLE[..]), moves in moves()) {
        let rig = project();
        let mut guest = serve(masked(&rig, mode));
        let mut packs = Vec::new();
        for (what, from, to) in moves {
            match what {
                0 | 1 => guest.rename(from, to).ok(),
                2 | 3 => guest.rename_with(from, to, RenameFlags::EXCHANGE).ok(),
                4 => guest.link(from, to).ok().map(drop),
                5 => guest.put(to, "KEY=own\n").ok(),
                6 => guest.mkdir(to).ok().map(drop),
                _ => {
                    guest.forget_all();
                    let snapshot = Snapshot::take(&mut guest, &rig, &packs);
                    snapshot.resume(&mut guest, &rig, masked(&rig, mode));
                    packs = snapshot.packs;
                    None
                }
            };
        }
        prop_assert!(!everything(&mut guest, "").contains(SECRET));
        prop_assert!(!rig.data_files().concat().contains(SECRET));
    }
}

fn moves() -> impl Strategy<Value = Vec<(u8, &'static str, &'static str)>> {
    let above = [
        "app",
        "app/.ssh",
        "etc",
        "etc/keys",
        "etc/private",
        ".git",
        "open",
        "open/samples",
    ];
    let paths = [
        &SECRETS[..],
        &above,
        &["spare", "new", "new/.env", "new/keys"],
    ]
    .concat();
    vec((0..8u8, select(paths.clone()), select(paths)), 1..30)
}
