//! Sends the same requests to `keiki-vmm` and to the Firecracker binary that `KEIKI_TEST_FIRECRACKER`
//! names, and compares what comes back.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use super::guest::Guest;
use super::monitor::{Answer, Monitor, VMM, request};
use super::network::with_tap;

crate::tests![answers_agree, metrics_logs_and_threads_agree];

/// Its first lines say how to read it.
const SEQUENCES: &str = include_str!("sequences.txt");

pub(super) fn peer() -> Option<PathBuf> {
    std::env::var_os("KEIKI_TEST_FIRECRACKER").map(|path| std::path::absolute(path).unwrap())
}

fn start(program: PathBuf, args: &[&str]) -> Monitor {
    let monitor = Monitor::run(program, &[&["--mmds-size-limit", "200"], args].concat());
    for name in ["disk", "other"] {
        fs::write(monitor.path(name), [0; 8192]).unwrap();
    }
    monitor
}

/// All of an answer but the wording of a fault.
fn shape(answer: Answer) -> (u16, bool, Value) {
    let mut body = serde_json::from_str(&answer.body).unwrap_or(Value::from(answer.body));
    for varying in [
        "/fault_message",
        "/total_memory",
        "/free_memory",
        "/available_memory",
        "/disk_caches",
        "/minor_faults",
        "/major_faults",
    ] {
        body.pointer_mut(varying)
            .into_iter()
            .for_each(|it| *it = it.is_string().into());
    }
    (answer.status, answer.is_deprecated, body)
}

fn step(monitor: &Monitor, step: &str) -> (u16, bool, Value) {
    let step = step
        .replace("LONG", &"x".repeat(300))
        .replace("HUGE", &"x".repeat(60_000));
    let mut words = step.splitn(3, ' ');
    match (words.next().unwrap(), words.next(), words.next()) {
        ("boot", ..) => (204, false, Guest::boot(monitor).sh("true").into()),
        (method, path, body) => shape(request(
            &monitor.path("api"),
            &format!("{method} {}", path.unwrap()),
            body.unwrap_or(""),
        )),
    }
}

fn answers_agree() {
    with_tap("unused", || {
        let (mut count, mut differences) = (0, Vec::new());
        for paragraph in SEQUENCES.split("\n\n").filter(|it| !it.starts_with('#')) {
            let (prelude, sequences): (Vec<_>, Vec<_>) =
                paragraph.lines().partition(|it| it.starts_with("given "));
            let is_shared = prelude.contains(&"given boot");
            count += sequences.len();
            let [ours, theirs] = [VMM.into(), peer().unwrap()].map(|program: PathBuf| {
                let fresh = || {
                    let monitor = start(program.clone(), &[]);
                    prelude
                        .iter()
                        .for_each(|it| assert_eq!(step(&monitor, &it[6..]).0, 204, "{it}"));
                    monitor
                };
                let shared = is_shared.then(fresh);
                let run = |line: &&str| {
                    let own = shared.is_none().then(fresh);
                    let monitor = own.as_ref().or(shared.as_ref()).unwrap();
                    let (steps, listed) = line.split_once(" ## ").unwrap_or((line, ""));
                    let after = ["GET /", "GET /vm/config"]
                        .into_iter()
                        .filter(|_| listed.is_empty());
                    Vec::from_iter(steps.split(" ; ").chain(after).map(|it| step(monitor, it)))
                };
                Vec::from_iter(sequences.iter().map(run))
            });
            for ((line, ours), theirs) in sequences.iter().zip(ours).zip(theirs) {
                let first = ours.iter().zip(&theirs).find(|(a, b)| a != b);
                if first.is_some() != line.contains(" ## ") {
                    differences.push(format!("{line}\n  ours and theirs: {}", json!(first)));
                }
            }
        }
        assert!(
            count >= 150 && differences.is_empty(),
            "of {count}:\n{}",
            differences.join("\n")
        );
    });
}

fn keys(prefix: &str, value: &Value) -> BTreeSet<String> {
    let nested = |(key, value): (&String, &Value)| keys(&format!("{prefix}.{key}"), value);
    value.as_object().map_or([prefix.to_owned()].into(), |it| {
        it.iter().flat_map(nested).collect()
    })
}

/// A line of the log, with digits, the level, the source file and the message made alike.
fn form(line: &str) -> String {
    let (head, _) = line.split_once("] ").unwrap();
    let (time, fields) = head.split_once(" [").unwrap();
    let [id, thread, level, file, number] =
        <[_; 5]>::try_from(Vec::from_iter(fields.split(':'))).unwrap();
    assert!(
        ["ERROR", "WARN", "INFO"].contains(&level)
            && file.ends_with(".rs")
            && number.parse::<u32>().is_ok()
    );
    format!(
        "{} {id} {thread}",
        time.replace(|c: char| c.is_ascii_digit(), "9")
    )
}

fn metrics_logs_and_threads_agree() {
    let links = tempfile::tempdir().unwrap();
    with_tap("tap0", || {
        let [ours, theirs] = [VMM.into(), peer().unwrap()].map(|program: PathBuf| {
            let link = links.path().join("firecracker");
            std::os::unix::fs::symlink(program, &link).unwrap();
            let monitor = start(
                link.clone(),
                &["--id", "vm-1", "--show-level", "--show-log-origin"],
            );
            fs::remove_file(link).unwrap();
            monitor.send(
                "PUT /machine-config",
                json!({"vcpu_count": 2, "mem_size_mib": 128}),
            );
            monitor.send(
                "PUT /drives/a",
                json!({"drive_id": "a", "path_on_host": "disk", "is_root_device": false}),
            );
            monitor.send(
                "PUT /network-interfaces/b",
                json!({"iface_id": "b", "host_dev_name": "tap0"}),
            );
            Guest::boot(&monitor).sh("true");
            monitor.act("FlushMetrics");
            let metrics = keys(
                "",
                &serde_json::from_str(monitor.read("metrics").lines().last().unwrap()).unwrap(),
            );
            let forms = BTreeSet::from_iter(
                monitor
                    .read("log")
                    .lines()
                    .map(form)
                    .filter(|it| !it.contains("fc_vcpu")),
            );
            (
                metrics,
                forms,
                Vec::from_iter(monitor.threads().into_iter().map(|(name, _)| name)),
            )
        });
        assert_eq!(
            Vec::from_iter(ours.0.symmetric_difference(&theirs.0)),
            [""; 0]
        );
        assert_eq!((ours.1, ours.2), (theirs.1, theirs.2));
    });
}
