//! A live monitor, seen from outside and from within.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use keiki_sandbox::{Gap, Job, Options, Pool, Sandbox, WorkspaceMode};
use rustix::io::Errno;
use rustix::process::{Pid, geteuid};
use tempfile::TempDir;

use crate::fixture::{bare, home, sandbox, sh, warm, warm_and_bare};
use crate::intruder::Intruder;
use crate::program::{KEIKI, assert_refused, descendants, keiki, spawn_until_ready, whole_summary};
use crate::project::{attach, options, project};

crate::tests![
    our_cold_monitor_is_jailed,
    our_pooled_monitor_is_jailed,
    an_ordinary_users_monitors_are_jailed,
    a_forbidden_call_ends_a_monitor_and_is_named,
    a_missing_layer_is_named_with_its_fix,
    landlock_holds_without_namespaces,
    a_host_without_cgroup_v2_is_warned_of_each_limit,
    a_cgroup_that_cannot_hold_the_limits_is_refused,
];

const NOBODY: u32 = 65534;

struct Monitor(PathBuf);

impl Monitor {
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    fn entries(&self, name: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.0.join(name)).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    fn assert_threads_are_confined(&self, user: u32) {
        let mut names = Vec::new();
        for thread in self.entries("task") {
            let status = fs::read_to_string(thread.join("status")).unwrap();
            let name = status.lines().next().unwrap().trim_start_matches("Name:\t");
            // KVM's own worker is listed among the threads, and never leaves the kernel.
            if name.starts_with("kvm-") {
                continue;
            }
            let ids = format!("Uid:\t{user}\t{user}\t{user}\t");
            let none = ["CapPrm", "CapEff", "CapAmb"].map(|set| format!("{set}:\t{:016}", 0));
            for line in ["Seccomp:\t2", "NoNewPrivs:\t1", &ids]
                .into_iter()
                .chain(none.iter().map(|it| &**it))
            {
                assert!(status.contains(line), "{line} in {status}");
            }
            names.push(name.to_owned());
        }
        names.sort();
        assert_eq!(names, ["keiki-launcher", "vcpu0", "workspace"]);
    }

    fn assert_it_sees_nothing(&self) {
        for kind in ["user", "mnt", "pid", "ipc", "uts", "net"] {
            let namespace = |process: &Path| fs::read_link(process.join("ns").join(kind)).unwrap();
            assert_ne!(namespace(&self.0), namespace("/proc/self".as_ref()));
        }
        assert_eq!(
            (self.entries("root"), self.entries("cwd")),
            (vec![], vec![])
        );
        assert!(
            !self.read("net/fib_trie").contains("host"),
            "it has an address"
        );
        for descriptor in self.entries("fd").iter().filter(|path| path.is_dir()) {
            let inode = |path: &Path| path.metadata().unwrap().ino();
            let is_top = inode(descriptor) == inode(&descriptor.join(".."));
            assert!(is_top, "`..` leads out of {:?}", fs::read_link(descriptor));
        }
    }

    fn assert_it_holds_only_its_own(&self) {
        assert_eq!(self.read("environ"), "");
        let own = ["anon_inode:", "socket:", "/dev/null", "/proc/", "/pagemap"];
        for descriptor in self.entries("fd").iter().filter(|path| !path.is_dir()) {
            let target = fs::read_link(descriptor).unwrap();
            let target = target.to_str().unwrap();
            assert!(
                own.iter().any(|kind| target.contains(kind)),
                "it holds {target}"
            );
        }
        let limits = self.read("limits");
        let core = limits
            .lines()
            .find(|line| line.starts_with("Max core"))
            .unwrap();
        assert_eq!(Vec::from_iter(core.split_whitespace())[4..6], ["0", "0"]);
    }

    fn assert_it_is_capped(&self) {
        let membership = self.read("cgroup");
        let path = membership
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap();
        let read =
            |name| fs::read_to_string(Path::new("/sys/fs/cgroup").join(path).join(name)).unwrap();
        assert_eq!(read("cgroup.procs").lines().count(), 1);
        for limit in ["memory.max", "memory.swap.max", "cpu.max", "pids.max"] {
            let path = Path::new("/sys/fs/cgroup").join(path).join(limit);
            if limit.contains("swap") && !path.exists() && !keiki_emulator::is_inside() {
                eprintln!("not checked: {limit}");
                continue;
            }
            assert!(!read(limit).starts_with("max"), "{limit}");
        }
    }
}

/// A real host may lack layers, and then keiki must have said so. The emulated one has them all.
fn assert_jailed(pid: i32, user: u32, gaps: &[Gap]) {
    assert!(gaps.is_empty() || !keiki_emulator::is_inside(), "{gaps:?}");
    let has = |layer: &str| {
        let gap = gaps.iter().find(|gap| gap.layer.contains(layer));
        gap.inspect(|gap| eprintln!("not checked: {}", gap.layer))
            .is_none()
    };
    let monitor = Monitor(format!("/proc/{pid}").into());
    monitor.assert_threads_are_confined(user);
    monitor.assert_it_holds_only_its_own();
    if has("namespaces") {
        monitor.assert_it_sees_nothing();
    }
    if has("cgroup") {
        monitor.assert_it_is_capped();
    }
}

/// Tries, as the monitor's own threads, to reach what lies beside its workspace and its `neighbour`.
fn assert_nothing_else_is_in_reach(pid: i32, parent: &Path, neighbour: i32) {
    let descriptors = Monitor(format!("/proc/{pid}").into()).entries("fd");
    let number = |path: &PathBuf| path.file_name()?.to_str()?.parse::<i32>().ok();
    let directories = descriptors.iter().filter(|it| it.is_dir());
    let directories = Vec::from_iter(directories.filter_map(number));
    let mut paths = Vec::from(["beside", "theirs/fixture"].map(|it| format!("../{it}")));
    paths.extend(["beside", "theirs/fixture"].map(|it| format!("{}/{it}", parent.display())));
    paths.extend(["mem", "root", "fd/0"].map(|it| format!("/proc/{neighbour}/{it}")));
    for entry in fs::read_dir(home().scratch()).unwrap() {
        paths.push(format!("../{}", entry.unwrap().file_name().display()));
    }

    let server = Intruder::enter(pid, "workspace");
    let opens = |path: &str, flags| {
        let bases = directories.iter().chain(&[libc::AT_FDCWD]);
        (bases.filter(|base| server.open(**base, path, flags).is_ok())).count()
    };
    assert_eq!(opens("fixture", libc::O_RDONLY), 1, "its own is in reach");
    assert_eq!(opens("fixture", libc::O_WRONLY), 0, "a copy's is writable");
    for path in paths {
        assert_eq!(opens(&path, libc::O_PATH), 0, "{path} is in reach");
    }
    drop(server);

    // This is the only call by which any of its threads can name a process.
    let main = Intruder::enter(pid, "keiki-launcher");
    let kick = [neighbour as u64, neighbour as u64, libc::SIGUSR1 as u64, 0];
    assert_eq!(main.call(libc::SYS_tgkill, kick), Err(Errno::SRCH));
}

fn assert_ours_is_jailed(start: impl FnOnce(&Options) -> Sandbox) {
    let parent = project(&[
        ("ours/fixture", "ours"),
        ("theirs/fixture", "theirs"),
        ("beside", ""),
    ]);
    let mut neighbour = attach(&parent.path().join("theirs"), WorkspaceMode::Copy);
    let mut sandbox = start(&options(&parent.path().join("ours"), WorkspaceMode::Copy));
    assert_eq!(sh(&mut sandbox, "cat fixture"), "ours");
    assert_eq!(sh(&mut neighbour, "echo > new; cat fixture"), "theirs");
    let user = if geteuid().is_root() {
        NOBODY
    } else {
        geteuid().as_raw()
    };
    let gaps = warm().jail_gaps();
    assert_jailed(sandbox.pid(), user, gaps);
    match gaps.iter().find(|gap| gap.layer.contains("namespaces")) {
        Some(gap) => eprintln!("not checked from within: {}", gap.layer),
        None => assert_nothing_else_is_in_reach(sandbox.pid(), parent.path(), neighbour.pid()),
    }
    assert_eq!(sh(&mut sandbox, "cat fixture"), "ours");
    assert_eq!(sh(&mut neighbour, "cat fixture"), "theirs");
}

fn a_forbidden_call_ends_a_monitor_and_is_named() {
    for (thread, words) in [
        ("keiki-launcher", "main"),
        ("workspace", "workspace"),
        ("vcpu0", "vCPU"),
    ] {
        let mut sandbox = sandbox();
        sh(&mut sandbox, "true");
        let exits = crate::program::Exits::new(Pid::from_raw(sandbox.pid()));
        Intruder::enter(sandbox.pid(), thread).leave_with(libc::SYS_socket);
        exits.wait();
        let error = sandbox
            .run(&Job::command(["true"]))
            .unwrap_err()
            .to_string();
        let expected = format!("its {words} thread made the forbidden system call 41");
        assert!(error.contains(&expected), "{error}");
    }
}

fn our_cold_monitor_is_jailed() {
    assert_ours_is_jailed(|options| warm().spawn(options).unwrap());
}

fn our_pooled_monitor_is_jailed() {
    let pool = Pool::new(crate::fixture::hot().clone(), 1).unwrap();
    pool.wait_until_full().unwrap();
    assert_ours_is_jailed(|options| pool.claim(options).unwrap());
}

/// Root lends a user the programs, the cache and a cgroup, as a login session would.
const AS_A_USER: &str = r#"set -e
    [ ! -L "$KEIKI_HOME/cache" ] || rm "$KEIKI_HOME/cache"
    mkdir -p "$KEIKI_HOME/cache" "$KEIKI_HOME/bin"
    chown -R 4242 "$KEIKI_HOME" "$PWD"
    mount --bind "$CACHE" "$KEIKI_HOME/cache"; mount --bind "$PROGRAMS" "$KEIKI_HOME/bin"
    mkdir -p "$SESSION/shell"; echo '+cpu +memory +pids' > "$SESSION/cgroup.subtree_control"
    chown -R 4242 "$SESSION"; echo $$ > "$SESSION/shell/cgroup.procs"
    program="$KEIKI_HOME/bin${1#"$PROGRAMS"}"; shift
    TMPDIR="$KEIKI_HOME" exec setpriv --reuid 4242 --regid "$(stat -c %g /dev/kvm)" \
        --clear-groups "$program" "$@""#;

fn an_ordinary_users_monitors_are_jailed() {
    let ((own, _), project) = (bare(), tempfile::tempdir().unwrap());
    let session = PathBuf::from(format!("/sys/fs/cgroup/keiki-test-{}", std::process::id()));
    let user = if geteuid().is_root() {
        4242
    } else {
        geteuid().as_raw()
    };
    // It is in one directory with this program.
    let keiki = Path::new(env!("CARGO_BIN_EXE_keiki"));
    let as_a_user = |program: &Path| {
        let mut command = Command::new(program);
        if geteuid().is_root() {
            command = Command::new("unshare");
            (command
                .args(["--mount", "sh", "-c", AS_A_USER, "sh"])
                .arg(program))
            .env("PROGRAMS", keiki.parent().unwrap())
            .env_remove("KEIKI_LAUNCHER")
            .env("CACHE", home().cache())
            .env("SESSION", &session);
        }
        (command.env("KEIKI_HOME", own.path())).current_dir(project.path());
        command
    };

    let mut tests = as_a_user(&std::env::current_exe().unwrap());
    let output = (tests.arg("jail::our_").env("KEIKI_TEST_TEMPLATE", "bare")).output();
    let (status, stdout, stderr) = whole_summary(output.unwrap());
    assert!(
        status == Some(0) && stdout.contains("2 passed"),
        "{stdout}{stderr}"
    );

    let mut command = as_a_user(keiki);
    command.args([
        "run",
        "--template",
        "bare",
        "--workspace",
        ".",
        "--workspace-mode",
        "write-through",
    ]);
    let mut child =
        spawn_until_ready(command.args(["--", "sh", "-c", "mkdir made; echo ready; cat"]));

    let monitor = descendants(Pid::from_child(&child)).pop().unwrap();
    assert_jailed(monitor.as_raw_pid(), user, warm().jail_gaps());
    assert_eq!(project.path().join("made").metadata().unwrap().uid(), user);
    let exits = crate::program::Exits::of(&child);
    drop(child.stdin.take());
    assert!(child.wait().unwrap().success());
    exits.wait();
    if geteuid().is_root() {
        // This fails if keiki has left a cgroup in it.
        fs::remove_dir(session.join("shell"))
            .and_then(|()| fs::remove_dir(session))
            .unwrap();
    }
}

/// On a host that has namespaces, they are turned off in a user namespace of the command's own.
fn a_missing_layer_is_named_with_its_fix() {
    let lacking = warm()
        .jail_gaps()
        .iter()
        .find(|gap| gap.layer.contains("namespaces"));
    let (own, _) = warm_and_bare();
    let without_namespaces = |args: &[&str]| {
        let script = r#"echo 0 > /proc/sys/user/max_user_namespaces && exec "$@""#;
        let mut command = Command::new(if lacking.is_some() { KEIKI } else { "unshare" });
        if lacking.is_none() {
            command.args(["--map-root-user", "sh", "-c", script, "sh", KEIKI]);
        }
        command.env("KEIKI_HOME", own.path());
        whole_summary(command.args(args).output().unwrap())
    };
    let fix = lacking.map_or("sysctl user.max_user_namespaces", |gap| &gap.fix);
    let names_it = |text: &str| text.contains("namespaces") && text.contains(fix);
    let (status, stdout, stderr) =
        without_namespaces(&["run", "--template", "bare", "--code", "6 * 7"]);
    assert!(
        (status, &*stdout) == (Some(0), "42\n") && names_it(&stderr),
        "{stderr}"
    );
    let (_, report, _) = without_namespaces(&["doctor"]);
    assert!(names_it(&report), "{report}");
}

/// Whether this test runs here. If it needs more than this host has, it has run in the emulated one.
fn runs_here(test: &str) -> bool {
    let has_all = warm().jail_gaps().is_empty();
    assert!(
        has_all || (!keiki_emulator::is_inside() && crate::hosting::in_emulated_host([test]) == 0)
    );
    has_all
}

/// `keiki run`, in namespaces of its own in which `script` has taken something away.
///
/// It gets a home too: in the emulated host, the usual one's files may belong to a user whom those
/// namespaces do not map.
fn run_after(script: &str) -> (TempDir, Command) {
    let ((own, _), mut command) = (warm_and_bare(), Command::new("unshare"));
    let script = format!(r#"{script} && exec "$@""#);
    command.args([
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        &script,
        "sh",
        KEIKI,
    ]);
    command.args(["run", "--template", "bare"]);
    command.env("KEIKI_HOME", own.path());
    (own, command)
}

fn landlock_holds_without_namespaces() {
    if !runs_here("landlock_holds_without") {
        return;
    }
    let parent = project(&[("ours/fixture", "ready\n"), ("beside", "")]);
    let (_home, mut command) = run_after("echo 0 > /proc/sys/user/max_user_namespaces");
    command.arg("--workspace").arg(parent.path().join("ours"));
    let mut child = spawn_until_ready(command.args(["--", "cat", "fixture", "-"]));
    let monitor = descendants(Pid::from_child(&child)).pop().unwrap();
    let server = Intruder::enter(monitor.as_raw_pid(), "workspace");
    let open = |name, flags| {
        let path = parent.path().join(name);
        server.open(libc::AT_FDCWD, path.to_str().unwrap(), flags)
    };
    assert_eq!(open("ours/fixture", libc::O_RDONLY), Ok(0));
    assert_eq!(open("ours/fixture", libc::O_WRONLY), Err(Errno::ACCESS));
    assert_eq!(open("beside", libc::O_RDONLY), Err(Errno::ACCESS));
    assert_eq!(open("", libc::O_RDONLY), Err(Errno::ACCESS));
    drop((server, child.stdin.take()));
    assert!(child.wait().unwrap().success());
}

/// A host with cgroup v1, or a hybrid one, has a tmpfs there.
fn a_host_without_cgroup_v2_is_warned_of_each_limit() {
    if !runs_here("a_host_without_cgroup_v2") {
        return;
    }
    let (_home, mut command) = run_after("mount -t tmpfs v1 /sys/fs/cgroup");
    let output = command.args(["--code", "6 * 7"]).output();
    let (status, stdout, stderr) = whole_summary(output.unwrap());
    let is_named = stderr.contains("without cgroup limits on the host (memory, pids, cpu)");
    assert!(
        (status, &*stdout) == (Some(0), "42\n") && is_named,
        "{stderr}"
    );
}

fn a_cgroup_that_cannot_hold_the_limits_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = keiki(&["--", "true"]);
    assert_refused(
        command.env("KEIKI_CGROUP", directory.path()),
        "memory, pids, cpu",
    );
}
