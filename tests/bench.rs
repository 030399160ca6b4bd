//! `keiki bench`, for what it reports. No figure is judged here.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::fixture::warm;
use crate::program::{KEIKI, assert_refused, run};

crate::tests![
    every_suite_reports_its_measures,
    a_users_workload_is_checked_at_a_set_rate,
    the_suites_of_the_api_report_their_measures,
    the_fs_suite_compares_both_modes_with_virtiofsd,
];

fn bench(args: &str, output: &tempfile::TempDir) -> Command {
    warm();
    let mut command = Command::new(KEIKI);
    command
        .arg("bench")
        .arg("-o")
        .arg(output.path())
        .args(args.split(' '));
    command
}

fn samples(output: &tempfile::TempDir) -> Value {
    serde_json::from_slice(&fs::read(output.path().join("samples.json")).unwrap()).unwrap()
}

fn every_suite_reports_its_measures() {
    let output = tempfile::tempdir().unwrap();
    let (status, table, stderr) = run(&mut bench(
        "boot clone exec density fork egress service gateway --runs 1 --concurrency 1 --clones 3 \
         --clients 3 --calls 6 --sandboxes 3 --stream 1M",
        &output,
    ));
    assert_eq!(status, Some(0), "{stderr}");
    let json = samples(&output);
    let summary = json["summary"].as_array().unwrap();
    assert_eq!(summary.len(), 36, "{table}");
    for series in summary {
        assert!(
            table.contains(series["measure"].as_str().unwrap())
                && series["p50"]["value"].is_number()
        );
    }
    assert_eq!(
        json["run"]["sha256"]["image"],
        crate::fixture::python().image_id()
    );
    assert_eq!(
        json["run"]["clock"] == "hardware",
        !keiki_emulator::is_inside()
    );
    assert!(
        fs::read_to_string(output.path().join("report.html"))
            .unwrap()
            .contains("<svg")
    );
}

fn a_users_workload_is_checked_at_a_set_rate() {
    let output = tempfile::tempdir().unwrap();
    let method = "clone --runs 1 --concurrency 1 --rate 50 --prefetch off --code 6*7 --expect";
    assert_refused(
        &mut bench(&format!("{method} 41"), &output),
        r#"answered "42" instead of "41""#,
    );
    assert_eq!(fs::read_dir(output.path()).unwrap().count(), 0);
    let mut after_boot = bench(&format!("boot {method} 41"), &output);
    assert_refused(&mut after_boot, "instead of");
    assert_eq!(samples(&output)["summary"][0]["measure"], "boot");
    assert_eq!(samples(&output)["run"]["unfinished"], true);

    let (status, table, stderr) = run(&mut bench(&format!("{method} 42"), &output));
    assert!(
        status == Some(0) && table.contains("clone at the arrival rate"),
        "{stderr}"
    );
    assert_eq!(samples(&output)["run"]["settings"]["prefetch"], false);
}

fn the_suites_of_the_api_report_their_measures() {
    let (output, home) = (tempfile::tempdir().unwrap(), crate::fixture::bare().0);
    let mut command = bench(
        "block api --template bare --runs 1 --code 6*7 --expect 42",
        &output,
    );
    if rustix::process::geteuid().is_root() {
        command.arg("network");
    }
    let (status, table, stderr) = run(command.env("KEIKI_HOME", home.path()));
    assert_eq!(status, Some(0), "{stderr}");
    let json = samples(&output);
    let summary = json["summary"].as_array().unwrap();
    assert_eq!(
        summary.len(),
        7 + 2 * usize::from(rustix::process::geteuid().is_root()),
        "{table}"
    );
    assert!(
        summary
            .iter()
            .all(|it| it["monitor"] == "keiki-vmm" && it["p50"]["value"].as_f64() > Some(0.0))
    );
}

fn the_fs_suite_compares_both_modes_with_virtiofsd() {
    let (output, home) = (tempfile::tempdir().unwrap(), crate::fixture::bare().0);
    let small = "--memory 128M --runs 1 --file-size 1M --source-files 25 --walked-files 50";
    let mut command = bench(&format!("fs --template bare {small}"), &output);
    let (status, table, stderr) = run(command.env("KEIKI_HOME", home.path()));
    assert_eq!(status, Some(0), "{stderr}");
    // The emulated host always has root.
    let has_peer = rustix::process::geteuid().is_root();
    assert_eq!(stderr.contains("has no peer"), !has_peer, "{stderr}");
    assert_eq!(table.contains("ratio to virtiofsd"), has_peer, "{table}");
    let json = samples(&output);
    let summary = json["summary"].as_array().unwrap();
    assert_eq!(summary.len(), 7 * (2 + usize::from(has_peer)), "{table}");
    for series in summary {
        let is_compared = has_peer && series["monitor"] != "virtiofsd";
        assert!(series["p50"]["value"].as_f64() > Some(0.0), "{series}");
        assert_eq!(series["ratio"].is_number(), is_compared, "{series}");
    }
}
