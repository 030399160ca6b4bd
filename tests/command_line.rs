//! The `keiki` command, as a user types it.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::fixture::{bare, repository};
use crate::program::{
    Exits, KEIKI, assert_refused, descendants, keiki, run, spawn_until_ready, summary,
};

crate::tests![
    the_main_job_prints_the_sums,
    streams_and_the_status_pass_through,
    a_file_runs_with_its_neighbours_and_its_variables,
    json_holds_results_errors_and_exact_bytes,
    limits_end_a_job_with_their_own_status,
    discarded_changes_are_mentioned,
    a_closed_output_ends_the_job,
    one_signal_ends_a_run_whose_reader_has_stalled,
    nothing_outlives_an_interrupted_or_killed_run,
    bad_snapshots_and_kernels_get_one_message,
    a_full_disk_leaves_nothing_half_written,
];

fn the_main_job_prints_the_sums() {
    let code = r#"import pandas as pd; pd.read_csv("sales.csv").groupby("region").amount.sum()"#;
    let sums = "region\neast     300\nnorth    270\nsouth    540\nwest     630\nName: amount, dtype: int64\n";
    let result = run(&mut keiki(&[
        "--workspace",
        "examples/sales",
        "--code",
        code,
    ]));
    assert_eq!(result, (Some(0), sums.into(), String::new()));
}

fn streams_and_the_status_pass_through() {
    let script = "tr a-z A-Z; echo $A $B $PWD $(id -un) >&2; exit 3";
    let mut command = keiki(&[
        "-e", "A=1", "-e", "B", "-u", "root", "-w", "/tmp", "--", "sh", "-c", script,
    ]);
    let mut child = command.env("B", "2").stdin(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"piped").unwrap();
    let result = summary(child.wait_with_output().unwrap());
    assert_eq!(result, (Some(3), "PIPED".into(), "1 2 /tmp root\n".into()));

    let (status, _, stderr) = run(&mut keiki(&["--", "no-such-program"]));
    assert!(
        status == Some(127) && stderr.contains("no-such-program"),
        "{stderr}"
    );
}

fn a_file_runs_with_its_neighbours_and_its_variables() {
    let project = tempfile::tempdir().unwrap();
    let write = |name, text| fs::write(project.path().join(name), text).unwrap();
    fs::create_dir(project.path().join("app")).unwrap();
    write("app/helper.py", "word = 'hello'");
    write(
        "app/main.py",
        "\u{feff}import helper, os\r\nprint(helper.word, os.environ['WHO'], __name__)\r\n1",
    );
    write(".env", "\u{feff}export WHO=\"the world\"\r\n");
    let mut command = keiki(&[
        "--workspace",
        ".",
        "--workspace-mode",
        "read-only",
        "--file",
        "app/main.py",
        "--env-file",
        ".env",
    ]);
    let (status, stdout, stderr) = run(command.current_dir(project.path()));
    assert_eq!(
        (status, &*stdout, &*stderr),
        (Some(0), "hello the world __main__\n", "")
    );
}

fn json_holds_results_errors_and_exact_bytes() {
    let object = |code| -> Value {
        serde_json::from_str(&run(&mut keiki(&["--json", "--code", code])).1).unwrap()
    };
    let good = object("import os; os.write(1, b'a\\xff'); 6 * 7");
    assert_eq!(
        (&good["exit_code"], &good["reason"]),
        (&json!(0), &json!("exited"))
    );
    assert_eq!(
        (&good["stdout"], &good["stdout_base64"]),
        (&json!("a\u{fffd}"), &json!("Yf8="))
    );
    assert_eq!(
        good["results"],
        json!([{"type": "value", "data": {"text/plain": "42"}}])
    );
    assert!(good["run_id"].is_string() && good["timings"]["total_ms"].is_number());

    let raised = object("{}['key']");
    assert_eq!(
        (&raised["exit_code"], &raised["error"]["name"]),
        (&json!(1), &json!("KeyError"))
    );
    let crashed = object(
        "import os; os.system('''sudo python3 -c 'import ctypes; ctypes.CDLL(None).reboot(0x1234567)' ''')",
    );
    assert_eq!(
        (&crashed["exit_code"], &crashed["reason"]),
        (&json!(125), &json!("crashed"))
    );
    let (_, misused, _) = run(&mut keiki(&["--json", "--timeout", "soon", "--code", "1"]));
    let misused: Value = serde_json::from_str(&misused).unwrap();
    assert!(
        misused["error"]["value"]
            .as_str()
            .unwrap()
            .contains("--timeout")
    );
}

fn limits_end_a_job_with_their_own_status() {
    let (status, _, stderr) = run(&mut keiki(&["--timeout", "200ms", "--", "sleep", "100000"]));
    assert_eq!(
        (status, &*stderr),
        (Some(124), "keiki: the job ran out of time\n")
    );
    let (status, _, stderr) = run(&mut keiki(&["--memory", "8M", "--", "tail", "/dev/zero"]));
    assert!(
        status == Some(137) && stderr.contains("out of memory"),
        "{stderr}"
    );
    let (status, _, stderr) = run(&mut keiki(&[
        "--pids",
        "1",
        "--",
        "sh",
        "-c",
        "true | true",
    ]));
    assert!(status == Some(2) && stderr.contains("fork"), "{stderr}");
}

fn discarded_changes_are_mentioned() {
    let (status, _, stderr) = run(&mut keiki(&[
        "--workspace",
        "examples/sales",
        "--",
        "rm",
        "sales.csv",
    ]));
    assert!(
        status == Some(0) && stderr.lines().count() == 1 && stderr.contains("1 path "),
        "{stderr}"
    );
    assert!(repository().join("examples/sales/sales.csv").exists());
}

fn a_closed_output_ends_the_job() {
    let mut child = keiki(&["--", "yes"]).spawn().unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 10])
        .unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(141));
}

fn one_signal_ends_a_run_whose_reader_has_stalled() {
    let mut child = spawn_until_ready(&mut keiki(&["--", "sh", "-c", "echo ready; exec yes"]));
    let pipe = child.stdout.as_ref().unwrap();
    let half = rustix::pipe::fcntl_getpipe_size(pipe).unwrap() as u64 / 2;
    while rustix::io::ioctl_fionread(pipe).unwrap() < half {
        std::thread::yield_now();
    }
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

fn nothing_outlives_an_interrupted_or_killed_run() {
    for (signal, status) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let script = "echo data > file; echo ready; exec sleep 100000";
        let mut child = spawn_until_ready(&mut keiki(&["--", "sh", "-c", script]));
        let processes = descendants(Pid::from_child(&child));
        let monitor = processes.last().unwrap().as_raw_pid();
        let scratch = crate::fixture::home().scratch();
        let inode = |path: &Path| Some(std::os::unix::fs::MetadataExt::ino(&path.metadata().ok()?));
        let held: Vec<_> = (fs::read_dir(format!("/proc/{monitor}/fd")).unwrap())
            .map(|fd| inode(&fd.unwrap().path()))
            .collect();
        let mut directories = fs::read_dir(scratch)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let own = directories
            .find(|path| inode(path).is_some() && held.contains(&inode(path)))
            .unwrap();
        let exits = Exits::new(processes);

        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), status);
        exits.wait();
        assert!(!own.exists());
    }
}

fn bad_snapshots_and_kernels_get_one_message() {
    let (home, template) = bare();
    let in_home = |args: &[&str]| {
        let mut command = keiki(&[&["--template", "bare"], args, &["--", "true"]].concat());
        command.env("KEIKI_HOME", home.path());
        command
    };
    let (status, _, console) = run(&mut in_home(&["--console", "--kernel-args", "loglevel=6"]));
    assert!(
        status == Some(0) && console.contains("console| [    0.000000] Linux version"),
        "{console}"
    );

    let warm = fs::read_dir(home.path().join("warm/bare"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    fs::File::options()
        .write(true)
        .open(warm.join("memory-0"))
        .unwrap()
        .set_len(4096)
        .unwrap();
    assert_refused(
        &mut in_home(&["--kernel-args", "loglevel=6"]),
        "memory-0\" has 4096 bytes",
    );
    assert!(!warm.exists());

    assert_refused(
        &mut in_home(&["--kernel", "README.md"]),
        "is not a Linux kernel",
    );
    let stump = home.path().join("stump");
    fs::write(&stump, &fs::read(template.kernel()).unwrap()[..1 << 20]).unwrap();
    assert_refused(
        &mut in_home(&["--kernel", stump.to_str().unwrap()]),
        "cut short",
    );
    let config = fs::read_to_string(template.kernel().with_file_name("config")).unwrap();
    fs::write(
        home.path().join("stump.config"),
        config.replace("CONFIG_VIRTIO_FS=y", ""),
    )
    .unwrap();
    assert_refused(
        &mut in_home(&["--kernel", stump.to_str().unwrap()]),
        "CONFIG_VIRTIO_FS",
    );
}

/// The small disk is a tmpfs in a mount namespace of the command's own. On a host that refuses to
/// make one, the test moves to the emulated host.
fn a_full_disk_leaves_nothing_half_written() {
    let probe = Command::new("unshare")
        .args(["--map-root-user", "--mount", "true"])
        .output();
    if !probe.unwrap().status.success() && !keiki_emulator::is_inside() {
        return assert_eq!(crate::hosting::in_emulated_host(["a_full_disk"]), 0);
    }
    let (home, _) = bare();
    let script = r#"mkdir "$KEIKI_HOME/warm" && mount -t tmpfs -o size=4M small "$KEIKI_HOME/warm" &&
        "$0" run --template bare -- true; status=$?; ls -A "$KEIKI_HOME/warm/bare"; exit $status"#;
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
    assert_refused(
        command.env("KEIKI_HOME", home.path()),
        "No space left on device",
    );
}
