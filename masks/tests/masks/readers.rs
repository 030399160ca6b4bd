//! The real readers still accept a masked file.

use std::fs;
use std::process::Command;

use keiki_masks::{Format, STAND_IN};
use tempfile::TempDir;

use crate::properties::{GIT_CONFIG, MARK, NETRC, PYPIRC};
use crate::{git, output};

/// A directory that holds the masked text as `file`.
fn masked(format: Format, text: &str) -> TempDir {
    let root = TempDir::new().unwrap();
    let text = text.replace('§', MARK) + "\n";
    fs::write(root.path().join("file"), format.mask(text.as_bytes())).unwrap();
    root
}

fn python(root: &TempDir, script: &str) -> String {
    output(
        Command::new("python3")
            .args(["-c", script])
            .current_dir(root),
    )
}

#[test]
fn git_reads_a_masked_configuration() {
    for line_end in ["\n", "\r\n"] {
        let root = masked(
            Format::GitConfig,
            &GIT_CONFIG.join("\n").replace('\n', line_end),
        );
        let list = git(root.path(), &["config", "--file", "file", "--list"]);
        assert!(list.contains(&format!("url=https://{STAND_IN}:{STAND_IN}@host/a.git\n")));
        assert!(list.contains(&format!(
            "a=!git push https://{STAND_IN}@host; echo \"#\"\n"
        )));
    }
}

#[test]
fn python_reads_a_masked_netrc() {
    let text = format!("{}\n{}", NETRC.join("\n"), NETRC[1]);
    let script = "import netrc; print(*netrc.netrc('file').authenticators('a'))";
    let login = python(&masked(Format::Netrc, &text), script);
    assert_eq!(login, format!("b {STAND_IN} {STAND_IN}\n"));
}

#[test]
fn python_reads_a_masked_pypirc() {
    let sections = PYPIRC.iter().enumerate();
    let text: String = sections.map(|(n, e)| format!("[{n}]\n{e}\n")).collect();
    let script = "import configparser; c = configparser.ConfigParser(); c.read('file', 'utf-8'); \
        print(len(c.sections()), c['2']['password'].strip())";
    let read = python(&masked(Format::Pypirc, &text), script);
    assert_eq!(read, format!("{} {STAND_IN}\n", PYPIRC.len()));
}
