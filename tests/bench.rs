//! `keiki bench`, for what it reports. No figure is judged here.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::fixture::warm;
use crate::program::{KEIKI, assert_refused, run};

crate::tests![
    every_suite_reports_its_measures,
    a_users_workload_is_checked_at_a_set_rate,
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
        "boot clone exec density --runs 1 --concurrency 1 --clones 3",
        &output,
    ));
    assert_eq!(status, Some(0), "{stderr}");
    let json = samples(&output);
    let summary = json["summary"].as_array().unwrap();
    assert_eq!(summary.len(), 17, "{table}");
    for series in summary {
        assert!(
            table.contains(series["measure"].as_str().unwrap())
                && series["p50"]["value"].is_number()
        );
    }
    assert_eq!(
        json["run"]["sha256"]["image"],
        crate::fixture::python().image_sha256()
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

    let (status, table, stderr) = run(&mut bench(&format!("{method} 42"), &output));
    assert!(
        status == Some(0) && table.contains("clone at the arrival rate"),
        "{stderr}"
    );
    assert_eq!(samples(&output)["run"]["settings"]["prefetch"], false);
}
