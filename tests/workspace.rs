//! A host directory in the guest, in each mode.

use std::fs;
use std::path::Path;

use keiki_sandbox::{Options, Sandbox, WorkspaceMode};
use tempfile::TempDir;

use crate::fixture::{as_root, eval, pattern, sh, shell, warm};

crate::tests![
    copy_keeps_changes_from_the_host,
    write_through_changes_the_host,
    read_only_holds_against_the_guests_root,
    links_lead_nowhere_on_the_host,
    git_works_in_a_copy,
    a_sandbox_with_a_workspace_refuses_to_be_saved_and_goes_on,
];

const EDIT: &str = "echo more >> notes.txt; mkdir out; cp big.bin out/; mv out done; rm big.bin";

fn project() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("notes.txt"), "notes\n").unwrap();
    fs::write(directory.path().join("big.bin"), pattern(3 << 20)).unwrap();
    directory
}

fn attach(directory: &Path, mode: WorkspaceMode) -> Sandbox {
    let mut options = Options::default();
    (options.workspace, options.workspace_mode) = (Some(directory.into()), mode);
    warm().spawn(&options).unwrap()
}

fn assert_untouched(directory: &Path) {
    assert_eq!(fs::read_dir(directory).unwrap().count(), 2);
    assert_eq!(fs::read(directory.join("notes.txt")).unwrap(), b"notes\n");
    assert!(fs::read(directory.join("big.bin")).unwrap() == pattern(3 << 20));
}

fn copy_keeps_changes_from_the_host() {
    let project = project();
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    let sum = sh(&mut sandbox, "cksum < big.bin");
    assert_eq!(sandbox.workspace_changes().unwrap(), 0);
    sh(&mut sandbox, EDIT);
    let seen = sh(&mut sandbox, "ls; cat notes.txt; cksum < done/big.bin");
    assert_eq!(seen, format!("done\nnotes.txt\nnotes\nmore\n{sum}"));
    assert!(sandbox.workspace_changes().unwrap() > 0);
    assert_untouched(project.path());
}

fn write_through_changes_the_host() {
    let project = project();
    let mut sandbox = attach(project.path(), WorkspaceMode::WriteThrough);
    sh(&mut sandbox, EDIT);
    eval(&mut sandbox, "open('cell.txt', 'w').write('from a cell')");
    let read = |name| fs::read(project.path().join(name)).unwrap();
    assert_eq!(read("notes.txt"), b"notes\nmore\n");
    assert_eq!(read("cell.txt"), b"from a cell");
    assert!(read("done/big.bin") == pattern(3 << 20));
    assert!(!project.path().join("big.bin").exists());
}

fn read_only_holds_against_the_guests_root() {
    let project = project();
    let mut sandbox = attach(project.path(), WorkspaceMode::ReadOnly);
    for attempt in [
        ": > notes.txt",
        "touch new",
        "rm big.bin",
        "chmod 0 notes.txt",
    ] {
        let job = as_root(shell(&format!("mount -o remount,rw /workspace; {attempt}")));
        let complaint = sandbox.run(&job).unwrap().stderr.text();
        assert!(
            complaint.contains("Read-only file system"),
            "{attempt}: {complaint}"
        );
    }
    assert_untouched(project.path());
}

fn links_lead_nowhere_on_the_host() {
    let (outside, inside) = (project(), tempfile::tempdir().unwrap());
    std::os::unix::fs::symlink(outside.path(), inside.path().join("link")).unwrap();
    let mut sandbox = attach(inside.path(), WorkspaceMode::WriteThrough);
    let output = sandbox
        .run(&as_root(shell(
            "cat link/notes.txt; echo x > link/notes.txt",
        )))
        .unwrap();
    assert_eq!(output.stdout.text(), "");
    assert_untouched(outside.path());
}

fn git_works_in_a_copy() {
    let project = project();
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    let script = "git init -q . && git add notes.txt && git -c user.name=a -c user.email=a@example.org \
                  commit -qm first && git status --short";
    assert_eq!(sh(&mut sandbox, script), "?? big.bin\n");
}

fn a_sandbox_with_a_workspace_refuses_to_be_saved_and_goes_on() {
    let (project, store) = (project(), tempfile::tempdir().unwrap());
    let mut sandbox = attach(project.path(), WorkspaceMode::Copy);
    let refusal = sandbox.save(&store.path().join("snapshot")).unwrap_err();
    assert!(refusal.to_string().contains("workspace"), "{refusal}");
    assert_eq!(fs::read_dir(store.path()).unwrap().count(), 0);
    assert_eq!(sh(&mut sandbox, "cat notes.txt"), "notes\n");
}
