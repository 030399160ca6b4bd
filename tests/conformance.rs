//! Other people's file system test suites, run in the guest on its workspace.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use keiki_sandbox::{Options, Output, WorkspaceMode};

use crate::fixture::{as_root, pattern, repository, shell, succeeded, warm};

crate::tests![
    fsx_is_clean_in_copy,
    fsx_is_clean_in_write_through,
    pjdfstest_fails_only_as_expected_in_copy,
    pjdfstest_fails_only_as_expected_in_write_through,
];

const FSX_SEED: u64 = 1;
const FSX_OPERATIONS: u32 = 2500;
/// Of its 398 for Linux. It skips one, because FUSE states no limit on links.
const MIN_PJDFSTEST_CASES: usize = 397;
const EXPECTED_FAILURES: &str = include_str!("conformance/expected-failures.txt");

/// Runs a `script` that calls `suite`, as root, in a workspace that has a file `existing` of the host's.
fn run(suite: &str, mode: WorkspaceMode, script: &str) -> Output {
    let directory = tempfile::tempdir().unwrap();
    let place = |name| directory.path().join(name);
    let program = repository().join("target/conformance/bin").join(suite);
    if let Err(error) = fs::copy(&program, place("suite")) {
        panic!("cannot copy {program:?}, which scripts/conformance-tools.sh builds: {error}");
    }
    let sources = repository().join("tests/conformance");
    fs::copy(sources.join(format!("{suite}.toml")), place("config")).unwrap();
    fs::copy(sources.join("mount.pl"), place("mount")).unwrap();
    fs::write(place("existing"), pattern(1 << 20)).unwrap();

    let mut options = Options::default();
    (options.workspace, options.workspace_mode) = (Some(directory.path().into()), mode);
    let script = format!(
        "set -e; chmod 755 .; install suite config mount /tmp; ln -s mount /tmp/umount
        export PATH=$PATH:/tmp NO_COLOR=1; {script}"
    );
    let mut sandbox = warm().spawn(&options).unwrap();
    sandbox.run(&as_root(shell(&script))).unwrap()
}

fn fsx_is_clean(mode: WorkspaceMode) {
    let script = format!("suite -f /tmp/config -P /tmp -S {FSX_SEED} -N {FSX_OPERATIONS} existing");
    let output = succeeded(run("fsx", mode, &script));
    assert_eq!(output.stdout.text(), "All operations completed A-OK!\n");
}

fn fsx_is_clean_in_copy() {
    fsx_is_clean(WorkspaceMode::Copy);
}

fn fsx_is_clean_in_write_through() {
    fsx_is_clean(WorkspaceMode::WriteThrough);
}

/// The cases in the groups that name `mode`.
fn expected_failures(mode: WorkspaceMode) -> BTreeSet<&'static str> {
    let (mut cases, mut applies) = (BTreeSet::new(), false);
    for line in EXPECTED_FAILURES.lines().filter(|it| !it.starts_with('#')) {
        match line.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            Some(modes) => applies = modes.split(' ').any(|it| mode == it.parse().unwrap()),
            None if applies => cases.extend(line.split_whitespace()),
            None => {}
        }
    }
    cases
}

/// What pjdfstest says: a line for each case, and indented lines of explanation.
#[derive(Default)]
struct Verdicts<'a> {
    passed: usize,
    failed: BTreeMap<&'a str, String>,
}

impl<'a> Verdicts<'a> {
    fn parse(report: &'a str) -> Self {
        let (mut verdicts, mut failing) = (Self::default(), None);
        for line in report.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                [_, "ok"] => (verdicts.passed, failing) = (verdicts.passed + 1, None),
                [_, "skipped"] | ["Summary:", ..] => failing = None,
                [case, "FAILED"] => failing = Some(case),
                _ => {}
            }
            if let Some(case) = failing {
                *verdicts.failed.entry(case).or_default() += &format!("{line}\n");
            }
        }
        verdicts
    }
}

fn pjdfstest_fails_only_as_expected(mode: WorkspaceMode) {
    let script = "sed s/false/true/ /tmp/config > /tmp/remounting
        suite -c /tmp/remounting -p /workspace erofs; suite -c /tmp/config -p /workspace";
    let output = run("pjdfstest", mode, script);
    let report = output.stdout.text();
    let Verdicts { passed, mut failed } = Verdicts::parse(&report);
    let summary = report.lines().last().unwrap_or_default();
    assert!(
        summary.starts_with(&format!("Summary: {} failed", failed.len()))
            && passed + failed.len() >= MIN_PJDFSTEST_CASES,
        "{report}{}",
        output.stderr.text()
    );
    let mut mended = expected_failures(mode);
    mended.retain(|case| failed.remove(case).is_none());
    assert!(
        failed.is_empty() && mended.is_empty(),
        "listed in expected-failures.txt for {mode}, and did not fail: {mended:#?}\nnot listed:\n{}",
        String::from_iter(failed.into_values())
    );
}

fn pjdfstest_fails_only_as_expected_in_copy() {
    pjdfstest_fails_only_as_expected(WorkspaceMode::Copy);
}

fn pjdfstest_fails_only_as_expected_in_write_through() {
    pjdfstest_fails_only_as_expected(WorkspaceMode::WriteThrough);
}
