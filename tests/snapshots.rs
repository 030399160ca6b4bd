//! Sandboxes that are saved with their workspaces, and resumed by another process.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};

use keiki_sandbox::{Error, Home, Mount, Options, Snapshot, WorkspaceMode};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::Value;

use crate::fixture::{eval, save, sh, spawn, warm, warm_and_bare};
use crate::forks::{GO_ON, OPEN_FILES, WENT_ON};
use crate::program::{Exits, KEIKI, assert_refused, run, spawn_until_ready};
use crate::project::{attach, on_host, options, project};

crate::tests![
    a_run_is_saved_and_resumed_by_name,
    a_served_file_that_has_changed_is_named,
    large_mounted_and_early_changes_are_named_and_secrets_are_not,
    a_killed_job_replaces_no_snapshot_and_a_saved_cell_flushes_into_its_patch,
    a_copy_of_the_directory_stands_in_for_it,
    write_through_is_saved_with_its_open_files,
    a_chain_stores_only_what_changed_since_the_template,
    a_killed_save_leaves_the_old_snapshot_or_the_new,
    a_save_on_a_full_disk_leaves_the_old_snapshot,
];

fn keiki_in(home: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(KEIKI);
    command
        .env("KEIKI_HOME", home)
        .args(args)
        .stdin(Stdio::null());
    command
}

#[track_caller]
fn succeeds(command: &mut Command) -> String {
    let (status, stdout, stderr) = run(command);
    assert_eq!((status, &*stderr), (Some(0), ""));
    stdout
}

fn a_run_is_saved_and_resumed_by_name() {
    let ((home, _), project) = (warm_and_bare(), project(&[("notes", "host\n")]));
    let keiki = |args: &[&str]| keiki_in(home.path(), args);
    let first = "import os; value = 41; os.system('echo guest >> notes; echo root > ~/file')";
    let start = [
        "run",
        "--template",
        "bare",
        "--save",
        "one",
        "--workspace-path",
        "/app",
        "--code",
        first,
    ];
    succeeds(keiki(&start).arg("--workspace").arg(project.path()));
    succeeds(&mut keiki(&[
        "run",
        "--from",
        "one",
        "--save",
        "two",
        "--code",
        "value += 1",
    ]));

    let listed = succeeds(&mut keiki(&["snapshot", "list"]));
    let names = listed.lines().map(|line| {
        line.split_whitespace()
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    });
    assert_eq!(
        Vec::from_iter(names),
        ["NAME TEMPLATE", "one bare", "two bare"]
    );
    let inspected: Value =
        serde_json::from_str(&succeeds(&mut keiki(&["snapshot", "inspect", "two"]))).unwrap();
    assert_eq!(inspected["workspace"], project.path().to_str().unwrap());
    assert_eq!(
        (&inspected["layers"], &inspected["served_files"]),
        (&3.into(), &1.into())
    );
    assert_eq!(
        succeeds(&mut keiki(&["snapshot", "verify"])),
        "one: ok\ntwo: ok\n"
    );
    assert_refused(
        &mut keiki(&["template", "rm", "bare"]),
        "keiki snapshot rm one two",
    );

    succeeds(&mut keiki(&["snapshot", "rm", "one"]));
    fs::remove_dir_all(home.path().join("warm")).unwrap();
    assert_refused(
        &mut keiki(&["run", "--from", "one", "--", "true"]),
        "no snapshot named \"one\"",
    );
    let patch = home.path().join("patch");
    let second = "os.system('pwd; cat notes ~/file'); value";
    let seen = succeeds(keiki(&["run", "--from", "two", "--code", second, "--patch"]).arg(&patch));
    assert_eq!(seen, "/app\nhost\nguest\nroot\n42\n");
    assert!(
        fs::read_to_string(patch)
            .unwrap()
            .ends_with(" host\n+guest\n")
    );

    fs::write(project.path().join("notes"), "edit\n").unwrap();
    let resume = ["run", "--from", "two", "--code", "value"];
    assert_refused(
        &mut keiki(&resume),
        "notes\" has changed since the snapshot was saved",
    );
    assert_refused(
        &mut keiki(&["snapshot", "verify", "two"]),
        "notes\" has changed",
    );
    let (status, stdout, stderr) = run(keiki(&resume).arg("--accept-changes"));
    assert!(
        status == Some(0) && stdout == "42\n" && stderr.contains("notes\" has changed"),
        "{stderr}"
    );

    fs::write(home.path().join("snapshots/two/files-0"), "").unwrap();
    assert_refused(&mut keiki(&resume), "files-0\" has 0 bytes");
    succeeds(&mut keiki(&["snapshot", "rm", "two"]));
    assert_eq!(
        fs::read_dir(home.path().join("snapshots")).unwrap().count(),
        0
    );
}

fn a_served_file_that_has_changed_is_named() {
    let project = project(&[
        ("read", "one"),
        ("moved", "one"),
        ("gone", "one"),
        ("unread", "one"),
    ]);
    let mut source = attach(project.path(), WorkspaceMode::Copy);
    sh(
        &mut source,
        "cat read gone; mv moved elsewhere; sudo sh -c 'echo 2 > /proc/sys/vm/drop_caches'",
    );
    let (_files, snapshot) = save(&mut source);
    on_host(project.path(), "printf two > unread");
    assert_eq!(sh(&mut spawn(&snapshot), "cat unread"), "two");

    on_host(
        project.path(),
        "touch -r read unread; printf two | tee read > moved; touch -r unread read; rm gone",
    );
    let Some(Error::HostFilesChanged(mut changed)) = snapshot.spawn(&Options::default()).err()
    else {
        panic!("the snapshot was resumed");
    };
    changed.sort();
    assert_eq!(
        changed,
        ["gone", "moved", "read"].map(|name| project.path().join(name))
    );
    let mut accepting = Options::default();
    accepting.accept_changes = true;
    let mut copy = snapshot.spawn(&accepting).unwrap();
    assert_eq!(copy.changed_since_save().len(), 3);
    assert_eq!(
        sh(&mut copy, "cat elsewhere read; ls gone 2>&- || :"),
        "twotwo"
    );
    assert_eq!(sh(&mut spawn(&save(&mut copy).1), "cat read"), "two");
}

fn large_mounted_and_early_changes_are_named_and_secrets_are_not() {
    let files = [("early", "one"), ("reread", "one"), (".env", "KEY=one\n")];
    let (data, project) = (project(&[("set", "one")]), project(&files));
    on_host(project.path(), "truncate -s 17M large");
    let mut options = options(project.path(), WorkspaceMode::Copy);
    options.mounts.push(Mount::new(data.path(), "/data"));
    let mut source = warm().spawn(&options).unwrap();
    sh(
        &mut source,
        "cat early reread .env /data/set; head -c 1 large",
    );
    on_host(project.path(), "echo longer | tee early > reread");
    sh(&mut source, "cat reread");
    let (files, snapshot) = save(&mut source);
    let mode = fs::metadata(files.path().join("snapshot")).unwrap().mode();
    assert_eq!(mode & 0o077, 0);

    on_host(
        project.path(),
        "echo KEY=rotated > .env; touch -d 2001-01-01 large",
    );
    on_host(data.path(), "printf two > set");
    let Err(Error::HostFilesChanged(changed)) = snapshot.spawn(&Options::default()) else {
        panic!("the snapshot was resumed");
    };
    let in_project = |name| project.path().join(name);
    assert_eq!(
        changed,
        [
            in_project("early"),
            in_project("large"),
            data.path().join("set")
        ]
    );
}

fn a_killed_job_replaces_no_snapshot_and_a_saved_cell_flushes_into_its_patch() {
    let (home, _) = warm_and_bare();
    let keiki = |args: &[&str]| keiki_in(home.path(), &[&["run"], args].concat());
    let (patch, code) = (
        home.path().join("patch"),
        "file = open('f', 'w'); n = file.write('late')",
    );
    let mut first = keiki(&[
        "--template",
        "bare",
        "--save",
        "it",
        "--code",
        code,
        "--patch",
    ]);
    succeeds(first.arg(&patch));
    assert!(fs::read_to_string(patch).unwrap().contains("\n+late\n"));

    let again = |code| keiki(&["--from", "it", "--save", "it", "--code", code]);
    let (status, _, stderr) = run(&mut again("import os; os.kill(os.getpid(), 9)"));
    assert!(
        status == Some(137) && stderr.contains("kept the snapshot"),
        "{stderr}"
    );
    assert_eq!(
        succeeds(&mut keiki(&["--from", "it", "--code", "n"])),
        "4\n"
    );

    on_host(&home.path().join("snapshots"), "cp -rL it copy");
    assert_refused(
        &mut keiki(&["--from", "copy", "--save", "copy", "--", "true"]),
        "another name",
    );
}

fn a_copy_of_the_directory_stands_in_for_it() {
    let (first, second) = (
        project(&[("old", "old"), ("old-gone", "gone")]),
        project(&[]),
    );
    let mut source = attach(first.path(), WorkspaceMode::Copy);
    eval(&mut source, OPEN_FILES);
    let (_files, snapshot) = save(&mut source);
    on_host(second.path(), &format!("cp -r {:?}/. .", first.path()));
    drop((source, first));

    assert!(snapshot.spawn(&Options::default()).is_err());
    let mut copy = snapshot
        .spawn(&options(second.path(), WorkspaceMode::Copy))
        .unwrap();
    assert_eq!(eval(&mut copy, GO_ON), WENT_ON);
}

fn write_through_is_saved_with_its_open_files() {
    let project = project(&[("old", "old"), ("old-gone", "gone")]);
    let mut source = attach(project.path(), WorkspaceMode::WriteThrough);
    eval(&mut source, &format!("{OPEN_FILES}\nshared[0] = 0"));
    sh(&mut source, "sync");
    eval(&mut source, "shared[0] = ord('m')");
    let (_files, snapshot) = save(&mut source);
    sh(&mut source, "sync");
    source.close();

    let refusal = snapshot.spawn(&Options::default()).err().unwrap();
    assert!(refusal.to_string().contains("write-through"), "{refusal}");
    let mut copy = snapshot
        .spawn(&options(project.path(), WorkspaceMode::WriteThrough))
        .unwrap();
    assert_eq!(eval(&mut copy, GO_ON), WENT_ON);
    assert_eq!(on_host(project.path(), "cat *"), "m2old12");
}

fn a_chain_stores_only_what_changed_since_the_template() {
    let (directory, template) = warm_and_bare();
    let home = Home::new(directory.path()).unwrap();
    let mut snapshot = template
        .warm(&template.machine(), &keiki_sandbox::Build::unattended())
        .unwrap();
    let inode = |it: &Snapshot| {
        std::os::unix::fs::MetadataExt::ino(&it.directory().join("memory-0").metadata().unwrap())
    };
    let templates = inode(&snapshot);
    for step in 0..10 {
        let mut sandbox = spawn(&snapshot);
        eval(
            &mut sandbox,
            &format!("open('{step}', 'w').write('{step}')"),
        );
        snapshot = sandbox.save_as("chain").unwrap();
        assert_eq!(inode(&snapshot), templates);
    }
    let stored = Snapshot::describe(&home, "chain").unwrap();
    assert!(
        stored.layers < 8 && stored.stored_bytes < 32 << 20,
        "{stored:?}"
    );
    assert_eq!(
        fs::read_dir(home.path().join("snapshots")).unwrap().count(),
        2
    );
    assert_eq!(
        sh(
            &mut spawn(&Snapshot::named(&home, "chain").unwrap()),
            "cat *"
        ),
        "0123456789"
    );
}

const RESUME: [&str; 6] = ["run", "--from", "it", "--", "cat", "count"];

/// Each save is killed after one more step in the store than the last, until one is through.
fn a_killed_save_leaves_the_old_snapshot_or_the_new() {
    let (home, _) = warm_and_bare();
    let keiki = |args: &[&str]| keiki_in(home.path(), args);
    succeeds(&mut keiki(&[
        "run",
        "--template",
        "bare",
        "--save",
        "it",
        "--",
        "sh",
        "-c",
        "echo 0 > count",
    ]));
    let (store, mut last) = (home.path().join("snapshots"), "0\n".to_owned());
    // The draft is made and renamed, and then the link is.
    for steps in 1..=4 {
        let script = format!("echo {steps} > count; echo ready; cat");
        let mut child = spawn_until_ready(&mut keiki(&[
            "run", "--from", "it", "--save", "it", "--", "sh", "-c", &script,
        ]));
        let (exits, watch) = (
            Exits::of(&child),
            inotify::init(CreateFlags::CLOEXEC).unwrap(),
        );
        inotify::add_watch(&watch, &store, WatchFlags::CREATE | WatchFlags::MOVED_TO).unwrap();
        drop(child.stdin.take());
        let mut buffer = [std::mem::MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(&watch, &mut buffer);
        (0..steps).for_each(|_| _ = events.next().unwrap());
        child.kill().unwrap();
        child.wait().unwrap();
        exits.wait();

        let count = succeeds(&mut keiki(&RESUME));
        assert!(
            count == format!("{steps}\n") || (count == last && steps < 4),
            "{count} after {steps}"
        );
        assert_eq!(succeeds(&mut keiki(&["snapshot", "verify"])), "it: ok\n");
        last = count;
    }
    // Age is what shows an emulated host that a save has died.
    on_host(
        &store,
        "find . -mindepth 1 -maxdepth 1 -exec touch -hd 2001-01-01 {} +",
    );
    succeeds(&mut keiki(&[
        "run", "--from", "it", "--save", "it", "--", "true",
    ]));
    assert_eq!(fs::read_dir(store).unwrap().count(), 2);
}

/// The disk fills up while the memory is written, and then while the workspace's files are.
fn a_save_on_a_full_disk_leaves_the_old_snapshot() {
    let probe = Command::new("unshare")
        .args(["--map-root-user", "--mount", "true"])
        .output();
    if !probe.unwrap().status.success() && !keiki_emulator::is_inside() {
        return assert_eq!(
            crate::hosting::in_emulated_host(["a_save_on_a_full_disk"]),
            0
        );
    }
    let (home, _) = warm_and_bare();
    let script = r#"set -e; store="$KEIKI_HOME/snapshots"
mkdir "$store"; mount -t tmpfs -o size=256M small "$store"
"$0" run --template bare --save it -- sh -c 'echo old > count'
for spare in 64 16384; do
    mount -o remount,size=$(($(du -sk "$store" | cut -f1) + spare))k "$store"
    "$0" run --from it --save it -- sh -c 'echo new > count; yes | dd of=big bs=1M count=24 iflag=fullblock oflag=direct status=none' 2>&1 | grep -c 'No space left'
    ls -A "$store" | wc -l
done
"$0" "$@""#;
    let mut command = Command::new("unshare");
    command.args([
        "--map-current-user",
        "--keep-caps",
        "--mount",
        "sh",
        "-c",
        script,
        KEIKI,
    ]);
    let (status, stdout, stderr) = run(command
        .args(RESUME)
        .env("KEIKI_HOME", home.path())
        .stdin(Stdio::null()));
    assert_eq!(
        (status, &*stdout),
        (Some(0), "1\n2\n1\n2\nold\n"),
        "{stderr}"
    );
}
