//! A host directory in the guest, in each mode.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use keiki_sandbox::{Mount, Pool, WorkspaceMode};
use rustix::process::geteuid;
use tempfile::TempDir;

use crate::fixture::{as_root, eval, pattern, save, sh, shell, spawn, warm};
use crate::program::{KEIKI, run};
use crate::project::{GIT, attach, on_host, options};

crate::tests![
    copy_keeps_changes_from_the_host,
    write_through_changes_the_host,
    read_only_holds_against_the_guests_root,
    links_lead_nowhere_on_the_host,
    git_works_and_agrees_with_the_host,
    the_guests_root_and_user_both_write_as_the_directorys_owner,
    the_next_job_sees_the_hosts_edits,
    a_large_tree_is_walked_and_deleted_with_few_descriptors,
    locks_attributes_and_holes_work_as_on_a_local_disk,
    the_quota_ends_in_enospc_and_deleting_makes_room,
    data_sets_are_mounted_read_only_beside_a_moved_workspace,
];

const EDIT: &str = "echo more >> notes.txt; mkdir out; cp big.bin out/; mv out done; rm big.bin";

fn project() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("notes.txt"), "notes\n").unwrap();
    fs::write(directory.path().join("big.bin"), pattern(3 << 20)).unwrap();
    directory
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

fn git_works_and_agrees_with_the_host() {
    let script = format!(
        "chmod +x notes.txt; git add .; {GIT} commit -qm second; git gc -q; echo more >> notes.txt
git reset -q --hard; git fsck; git status --short; git ls-files -s notes.txt | cut -c-6
python3 -Sc 'import os; os.write(os.open(\"sealed\", os.O_CREAT | os.O_WRONLY, 0o444), b\"in\")'
cat sealed; stat -c %a sealed"
    );
    for mode in [WorkspaceMode::Copy, WorkspaceMode::WriteThrough] {
        let project = project();
        on_host(
            project.path(),
            &format!("rm big.bin; git init -q; {GIT} commit -qm first --allow-empty"),
        );
        let mut sandbox = attach(project.path(), mode);
        assert_eq!(
            sh(&mut sandbox, &format!("set -e; {script}")),
            "100755\nin444\n"
        );
        let expected = match mode {
            WorkspaceMode::Copy => "?? notes.txt\n1\n",
            _ => "?? sealed\n2\n",
        };
        assert_eq!(
            on_host(
                project.path(),
                "git status --short; git rev-list --count HEAD"
            ),
            expected
        );
    }
}

fn the_guests_root_and_user_both_write_as_the_directorys_owner() {
    let project = project();
    if geteuid().is_root() {
        on_host(project.path(), "chown -R 4242:4243 .");
    }
    for mode in [WorkspaceMode::Copy, WorkspaceMode::WriteThrough] {
        let mut sandbox = attach(project.path(), mode);
        sh(
            &mut sandbox,
            "set -e; sudo mkdir d; sudo touch d/roots; echo a > d/users; echo b >> d/roots; sudo tee -a d/users < notes.txt",
        );
    }
    assert_eq!(
        on_host(project.path(), "stat -c %u:%g . d d/* | uniq | wc -l"),
        "1\n"
    );
}

fn the_next_job_sees_the_hosts_edits() {
    for mode in [
        WorkspaceMode::Copy,
        WorkspaceMode::ReadOnly,
        WorkspaceMode::WriteThrough,
    ] {
        let project = crate::project::project(&[
            ("edited", "one"),
            ("replaced", "one"),
            ("d/moved", ""),
            ("gone", ""),
        ]);
        let mut sandbox = attach(project.path(), mode);
        let look = "import os; names = ['d/moved', 'e/moved', 'gone', 'new']
held.seek(0); held.read(), open('replaced').read(), [it for it in names if os.path.exists(it)]";
        let before = eval(
            &mut sandbox,
            &format!("held = open('edited', 'rb', buffering=0)\n{look}"),
        );
        assert_eq!(before, "(b'one', 'one', ['d/moved', 'gone'])");
        // With no process to start, the second job comes within the time for which names are cached.
        eval(&mut sandbox, look);
        let path = |name| project.path().join(name);
        fs::write(path("edited"), "three").unwrap();
        fs::write(path("draft"), "two").unwrap();
        for (from, to) in [("draft", "replaced"), ("d", "e"), ("gone", "new")] {
            fs::rename(path(from), path(to)).unwrap();
        }
        assert_eq!(
            eval(&mut sandbox, look),
            "(b'three', 'two', ['e/moved', 'new'])",
            "{mode}"
        );
    }
}

fn a_large_tree_is_walked_and_deleted_with_few_descriptors() {
    for mode in ["copy", "write-through"] {
        let project = tempfile::tempdir().unwrap();
        for number in 0..1500 {
            let directory = project
                .path()
                .join(format!("{}/{}", number % 10, number % 300));
            fs::create_dir_all(&directory).unwrap();
            fs::write(directory.join(number.to_string()), "x").unwrap();
        }
        let script = "find . -type f -exec cat {} + | wc -c; rm -r *; ls";
        let mut command = Command::new("sh");
        command.args([
            "-c",
            "ulimit -n 1024; exec \"$@\"",
            "sh",
            KEIKI,
            "run",
            "--workspace",
            ".",
        ]);
        command
            .args(["--workspace-mode", mode, "--", "sh", "-c", script])
            .stdin(Stdio::null());
        let (status, stdout, stderr) = run(command.current_dir(project.path()));
        assert_eq!((status, &*stdout), (Some(0), "1500\n"), "{stderr}");
    }
}

fn locks_attributes_and_holes_work_as_on_a_local_disk() {
    let code = "import fcntl, os
fd = os.open('.', os.O_TMPFILE | os.O_RDWR, 0o644)
os.pwrite(fd, b'end', 1 << 30); os.link(f'/proc/self/fd/{fd}', 'sparse', src_dir_fd=fd, follow_symlinks=True)
os.setxattr('sparse', 'user.note', b'kept'); os.utime('sparse', ns=(1, 1_000_000_007))
fcntl.flock(fd, fcntl.LOCK_EX); status = os.stat('sparse')
os.system('sudo sh -c \"echo 3 > /proc/sys/vm/drop_caches\"')
(os.system('flock -n sparse true') != 0, os.getxattr('sparse', 'user.note'), status.st_mtime_ns,
 status.st_blocks < 8192, os.lseek(fd, 0, os.SEEK_DATA) > 0, os.stat('sparse').st_ino == status.st_ino)";
    for mode in [WorkspaceMode::Copy, WorkspaceMode::WriteThrough] {
        let project = project();
        let seen = eval(&mut attach(project.path(), mode), code);
        assert_eq!(
            seen, "(True, b'kept', 1000000007, True, True, True)",
            "{mode}"
        );
    }
}

fn the_quota_ends_in_enospc_and_deleting_makes_room() {
    for mode in [WorkspaceMode::Copy, WorkspaceMode::WriteThrough] {
        let project = project();
        let mut options = options(project.path(), mode);
        (options.quota_bytes, options.inodes) = (Some(2 << 20), Some(20));
        let mut sandbox = warm().spawn(&options).unwrap();
        for (flood, left) in [
            ("dd if=/dev/zero of=f0 bs=64k count=64", "wc -c < f0"),
            ("touch $(seq -f f%g 30)", "ls f* | wc -l"),
        ] {
            let complaint = sandbox.run(&as_root(shell(flood))).unwrap().stderr.text();
            assert!(complaint.contains("No space left"), "{mode}: {complaint}");
            let made: u64 = sh(&mut sandbox, left).trim().parse().unwrap();
            assert!(
                (1 << 20..=2 << 20).contains(&made) || (15..=20).contains(&made),
                "{mode}: {made}"
            );
            sh(
                &mut sandbox,
                "rm f*; until head -c 1M /dev/zero > f0; do :; done; rm f0",
            );
        }
    }
}

fn data_sets_are_mounted_read_only_beside_a_moved_workspace() {
    let (project, data) = (
        project(),
        crate::project::project(&[("set/rows", "1,2\n"), (".env", "KEY=hush")]),
    );
    if geteuid().is_root() {
        on_host(data.path(), "chown -R 4242:4243 .");
    }
    let mut options = options(project.path(), WorkspaceMode::Copy);
    options.workspace_path = Some("/home/user/app".into());
    options.mounts = Vec::from(
        [("set", "/home/user/app/in"), ("", "/data")]
            .map(|(directory, path)| Mount::new(data.path().join(directory), path)),
    );
    let look = "pwd; ls; cat in/rows /data/set/rows; grep -c hush /data/.env || :";
    let expected = "/home/user/app\nbig.bin\nin\nnotes.txt\n1,2\n1,2\n0\n";
    let pool = Pool::new(warm().clone(), 1).unwrap();
    pool.wait_until_full().unwrap();
    let mut sandbox = pool.claim(&options).unwrap();
    assert_eq!(
        eval(&mut sandbox, "import os; os.getcwd()"),
        "'/home/user/app'"
    );
    let attempt = as_root(shell("mount -o remount,rw,bind /data; : > /data/set/rows"));
    assert!(
        sandbox
            .run(&attempt)
            .unwrap()
            .stderr
            .text()
            .contains("Read-only file system")
    );

    let (fork, resumed) = (
        sandbox.fork(1).unwrap().remove(0),
        spawn(&save(&mut sandbox).1),
    );
    sandbox.rollback(warm()).unwrap();
    for mut sandbox in [sandbox, fork, resumed, warm().spawn(&options).unwrap()] {
        assert_eq!(sh(&mut sandbox, look), expected);
        assert_eq!(sandbox.patch().unwrap().bytes, b"");
    }

    options.workspace_mode = WorkspaceMode::ReadOnly;
    let refusal = warm().spawn(&options).err().unwrap().to_string();
    assert!(
        refusal.contains("app/in") && refusal.contains("Read-only"),
        "{refusal}"
    );
}
