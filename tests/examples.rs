//! The scripts in `examples/`, as their reader would run them.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::fixture::{self, own_home, repository};
use crate::program::{KEIKI, summary};

crate::tests![
    a_csv_and_a_workbook_become_a_chart,
    a_repository_in_an_image_is_mended_by_a_patch_that_passes_in_a_fresh_sandbox,
];

/// Returns its output and errors. It writes beneath `result`.
fn run(example: &str, home: &Path, result: &Path) -> (String, String) {
    let programs = Path::new(KEIKI).parent().unwrap().display();
    let output = Command::new(repository().join("examples").join(example).join("run.sh"))
        .arg(result)
        .env(
            "PATH",
            format!("{programs}:{}", std::env::var("PATH").unwrap()),
        )
        .env("KEIKI_HOME", home)
        .stdin(Stdio::null())
        .output();
    let (status, stdout, stderr) = summary(output.unwrap());
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    (stdout, stderr)
}

/// The picture's width and height. A copy is kept for a person to look at.
fn examine(png: &Path, name: &str) -> (u32, u32) {
    let bytes = fs::read(png).unwrap();
    assert!(bytes.starts_with(b"\x89PNG") && bytes.len() > 4000);
    fs::write(
        fixture::home().cache().join(format!("test-{name}.png")),
        &bytes,
    )
    .unwrap();
    let word = |at: usize| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap());
    (word(16), word(20))
}

fn a_csv_and_a_workbook_become_a_chart() {
    let directory = tempfile::tempdir().unwrap();
    let (stdout, stderr) = run("chart", fixture::home().path(), directory.path());
    assert!(stdout.contains("west       550    630"), "{stdout}");
    assert!(stderr.contains("result-1.png"), "{stderr}");
    let (width, height) = examine(&directory.path().join("result-1.png"), "chart");
    assert!(width > 400 && height > 300);
}

fn a_repository_in_an_image_is_mended_by_a_patch_that_passes_in_a_fresh_sandbox() {
    let (home, _) = own_home();
    let patch = home.path().join("fix.patch");
    let (_, stderr) = run("evaluation", home.path(), &patch);
    assert!(
        stderr.contains("FAILED (failures=1)") && stderr.contains("\nOK\n"),
        "{stderr}"
    );
    let patch = fs::read_to_string(patch).unwrap();
    assert_eq!(patch.matches("diff --git").count(), 1, "{patch}");
    assert!(patch.contains("+        total += int"), "{patch}");
}

pub(crate) fn chromium_photographs_a_page_that_its_guest_serves() {
    let (home, _) = own_home();
    let (page, _) = run("browser", home.path(), &home.path().join("out"));
    assert!(page.contains("The script says 42."), "{page}");
    assert_eq!(examine(&home.path().join("out/page.png"), "browser").0, 640);
}
