//! The `keiki` command on this machine: what it answers without a guest, and the emulated host.
#![cfg(test)]

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use keiki_sandbox::recipe::{Base, Language};
use keiki_sandbox::{Build, Home, Recipe, Template};

const KEIKI: &str = env!("CARGO_BIN_EXE_keiki");

fn keiki(home: &Path, args: &[&str]) -> (i32, String, String) {
    let mut command = Command::new(KEIKI);
    let output = command.args(args).env("KEIKI_HOME", home).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (
        output.status.code().unwrap(),
        text(output.stdout),
        text(output.stderr),
    )
}

/// Stores a template of the directory `root`, with a stand-in for its kernel and its warm snapshot.
fn plant(home: &Path, name: &str, root: &Path) {
    let kernel = home.join(format!("cache/kernel-{}", keiki_kernel::fingerprint()));
    for directory in [kernel, home.join(format!("warm/{name}/key"))] {
        fs::create_dir_all(directory).unwrap();
    }
    let mut recipe = Recipe::new(Base::Root(root.into()));
    (recipe.cpus, recipe.memory_bytes) = (Some(2), Some(1 << 28));
    (recipe.language, recipe.preload) = (Some(Language::Python), Some(vec!["json".into()]));
    let built = Template::build(
        &Home::new(home).unwrap(),
        name,
        &recipe,
        &Build::unattended(),
    );
    built.unwrap().store().unwrap();
}

#[test]
fn storing_a_template_spares_a_warm_snapshot_that_an_emulated_host_is_making() {
    let [home, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let unfinished = home.path().join("warm/it/.unfinished");
    fs::create_dir_all(&unfinished).unwrap();
    plant(home.path(), "it", root.path());
    assert!(unfinished.exists() && !home.path().join("warm/it/key").exists());
}

#[test]
fn bad_input_gets_one_line_and_125_and_leaves_nothing() {
    let home = tempfile::tempdir().unwrap();
    for (args, words) in [
        (
            &["run", "--workspace", "/no/such", "--code", "1"][..],
            "\"/no/such\": No such file",
        ),
        (
            &["run", "--workspace", "/dev/null", "--code", "1"],
            "Not a directory",
        ),
        (
            &["run", "--template", "absent", "--code", "1"],
            "no template named \"absent\"",
        ),
        (
            &["run", "--template", "../up", "--code", "1"],
            "cannot name a template",
        ),
        (
            &["run", "--file", "/no/such.py"],
            "cannot read \"/no/such.py\"",
        ),
        (&["run", "-e", "=1", "--code", "1"], "names no variable"),
        (&["template", "rm", "absent"], "no template named"),
        (&["template", "build", "absent"], "no stock template named"),
    ] {
        let (status, stdout, stderr) = keiki(home.path(), args);
        assert_eq!(
            (status, &*stdout, stderr.lines().count()),
            (125, "", 1),
            "{stderr}"
        );
        assert!(stderr.contains(words), "{stderr}");
    }
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

#[test]
fn a_wrong_option_is_125_and_a_failure_with_json_is_json() {
    let home = tempfile::tempdir().unwrap();
    for args in [
        &["run"][..],
        &["run", "--cpus", "33", "--", "true"],
        &["run", "--code", "1", "--", "true"],
    ] {
        assert_eq!(keiki(home.path(), args).0, 125, "{args:?}");
    }
    let (_, stdout, _) = keiki(
        home.path(),
        &["run", "--json", "--template", "absent", "--code", "1"],
    );
    let object: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(object["exit_code"], 125);
    assert!(
        object["error"]["value"]
            .as_str()
            .unwrap()
            .contains("absent")
    );
}

#[test]
fn a_layer_is_pruned_once_the_last_template_that_uses_it_has_gone() {
    let [home, root] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let home = home.path();
    plant(home, "first", root.path());
    plant(home, "second", root.path());
    let listing = keiki(home, &["template", "list"]).1;
    assert_eq!(
        listing.lines().nth(2),
        Some("second  2     256 MiB   0 MiB     python      json")
    );

    for (name, pruned) in [
        ("first", "layers: 0, kernels: 0"),
        ("second", "layers: 1, kernels: 0"),
    ] {
        assert_eq!(keiki(home, &["template", "rm", name]).0, 0);
        assert!(!home.join("warm").join(name).exists());
        let said = keiki(home, &["template", "prune"]).2;
        assert!(said.contains(pruned), "{said}");
    }
    assert_eq!(keiki(home, &["template", "list"]).1.lines().count(), 1);
}

#[test]
fn the_doctor_names_what_is_missing_and_its_fix() {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(KEIKI);
    command
        .args(["doctor", "--host", "emulated"])
        .env("KEIKI_HOME", home.path())
        .env("PATH", home.path());
    let output = command.output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    for words in [
        "qemu-system-x86",
        "apt-get install gcc bc bison curl flex",
        "keiki template build",
    ] {
        assert!(report.contains(words), "{report}");
    }
}

#[test]
fn the_emulated_host_carries_pipes_files_and_the_status() {
    let workspace = tempfile::tempdir().unwrap();
    let script = r#""$0" run --host emulated --workspace . --workspace-mode write-through \
        --env-file <(echo WORD=carried) -- sh -c 'cat > saved; echo $WORD; exit 7'"#;
    let mut command = Command::new("bash");
    command
        .args(["-c", script, KEIKI])
        .current_dir(workspace.path());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(b"from outside")
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.code(), &*output.stdout),
        (Some(7), &b"carried\n"[..])
    );
    assert_eq!(
        fs::read(workspace.path().join("saved")).unwrap(),
        b"from outside"
    );
}

#[test]
fn the_emulated_host_reaches_what_is_admitted_on_this_machine() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"from outside\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    });
    let script = format!("exec 3<>/dev/tcp/a.test/{port}; head -n 1 <&3; echo last words >&3");
    let line = "run --host emulated --allow a.test --add-host a.test:127.0.0.1 -- bash -c";
    let output = Command::new(KEIKI)
        .args(line.split(' '))
        .arg(script)
        .output()
        .unwrap();
    assert_eq!(output.stdout, b"from outside\n", "{output:?}");
    assert_eq!(server.join().unwrap(), "last words\n");
}

#[test]
fn only_a_command_that_starts_guests_takes_a_host() {
    let home = tempfile::tempdir().unwrap();
    for (command, starts_guests) in [
        ("run", true),
        ("template build", true),
        ("template list", false),
        ("file read", true),
        ("audit list", false),
        ("gateway", false),
    ] {
        let args = Vec::from_iter(command.split(' ').chain(["--help"]));
        let help = keiki(home.path(), &args).1;
        assert_eq!(help.contains("--host <HOST>"), starts_guests, "{help}");
    }
}
