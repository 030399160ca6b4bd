//! A home that an earlier release wrote opens whole. `tests/formats/README.md` says what it holds.
#![cfg(test)]

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

/// Opening a file may set its time, so each test has a copy.
fn home() -> TempDir {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats/1/home/.");
    let (copy, mut command) = (tempfile::tempdir().unwrap(), Command::new("cp"));
    command.arg("-R").arg(stored).arg(copy.path());
    assert!(command.status().unwrap().success());
    copy
}

#[track_caller]
fn keiki(home: &TempDir, line: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_keiki"));
    command.args(line.split(' ')).env("KEIKI_HOME", home.path());
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_template_opens_with_its_image() {
    let table = keiki(&home(), "template list");
    let row = Vec::from_iter(table.lines().nth(1).unwrap().split_whitespace());
    assert_eq!(row, ["tiny", "1", "128", "MiB", "0", "MiB", "-"]);
}

#[test]
fn a_snapshot_opens_with_its_machine_disk_workspace_and_policy() {
    let home = home();
    assert_eq!(keiki(&home, "snapshot verify"), "saved: ok\n");
    let found: Value = serde_json::from_str(&keiki(&home, "snapshot inspect saved")).unwrap();
    let network = json!({"allow": ["a.test"], "secrets": [], "hosts": {"a.test": "127.0.0.1"}});
    for (field, value) in [
        ("template", json!("tiny")),
        ("memory_bytes", json!(128 << 20)),
        ("disk_bytes", json!(16 << 20)),
        ("workspace_path", json!("/app")),
        ("network", network),
    ] {
        assert_eq!(found[field], value, "{field}");
    }
}

#[test]
fn the_audit_log_verifies_and_the_keys_are_known() {
    let home = home();
    keiki(&home, "audit verify");
    for kind in ["command", "exit", "sandbox", "file", "secret", "build"] {
        assert_ne!(
            keiki(&home, &format!("audit export --kind {kind}")),
            "",
            "{kind}"
        );
    }
    assert!(keiki(&home, "key list").ends_with("  default\n"));
}
