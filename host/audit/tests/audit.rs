//! The log as its writers, its readers and someone with an editor use it.

#![cfg(test)]

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use keiki_audit::{Digest, Error, Excerpt, Filter, Log, MAX_RECORD_BYTES, Scope, read, verify};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const SCOPE: Scope = Scope {
    tenant: "ann",
    sandbox: "box",
    run: "",
};

/// A log of closed segments, each with its number as the details of one record.
fn log_of(segments: u64) -> TempDir {
    let directory = tempdir().unwrap();
    for number in 1..=segments {
        let log = Log::open(directory.path()).unwrap();
        log.append(SCOPE, "test", &number).unwrap();
    }
    directory
}

fn path(directory: impl AsRef<Path>, number: u64) -> PathBuf {
    (directory.as_ref()).join(format!("{:09}/{number:012}.jsonl", number / 1000))
}

fn edit(directory: &TempDir, number: u64, change: impl Fn(&mut Vec<String>)) {
    let text = fs::read_to_string(path(directory, number)).unwrap();
    let mut lines = Vec::from_iter(text.split_inclusive('\n').map(String::from));
    change(&mut lines);
    fs::write(path(directory, number), lines.concat()).unwrap();
}

#[track_caller]
fn assert_broken(directory: &TempDir, number: u64, at: u64) {
    match verify(directory.path()) {
        Err(Error::Broken {
            path: file, line, ..
        }) => assert_eq!((file, line), (path(directory, number), at)),
        other => panic!("{other:?}"),
    }
}

#[test]
fn records_are_read_as_stored_and_filtered() {
    let directory = log_of(1);
    let all = Vec::from_iter(read(directory.path(), Filter::default()).unwrap().flatten());
    let lines = String::from_iter(all.iter().map(|it| it.line.clone() + "\n"));
    assert_eq!(lines, fs::read_to_string(path(&directory, 1)).unwrap());
    assert_eq!(verify(directory.path()).unwrap().head.unwrap(), all[2].hash);
    let count = |change: &dyn Fn(&mut Filter)| {
        let mut filter = Filter::default();
        change(&mut filter);
        read(directory.path(), filter).unwrap().count()
    };
    assert_eq!(count(&|it| it.tenant = Some("ann".into())), 1);
    assert_eq!(count(&|it| it.sandbox = Some("box".into())), 1);
    assert_eq!(count(&|it| it.run = Some("box".into())), 0);
    assert_eq!(count(&|it| it.kind = Some("log".into())), 2);
    assert_eq!(count(&|it| it.since = Some(all[0].time())), 3);
    assert_eq!(count(&|it| it.since = Some(all[0].time() + DAY)), 0);
    assert_eq!(count(&|it| it.until = Some(all[0].time() - DAY)), 0);
}

#[test]
fn a_missing_directory_is_an_empty_log_and_is_made_private() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("audit");
    assert_eq!(read(&directory, Filter::default()).unwrap().count(), 0);
    assert_eq!(verify(&directory).unwrap().head, None);
    Log::open(&directory).unwrap().sync().unwrap();
    let mode = |it: &Path| it.metadata().unwrap().permissions().mode() & 0o777;
    let modes = Vec::from_iter(path(&directory, 1).ancestors().take(3).map(mode));
    assert_eq!(modes, [0o600, 0o700, 0o700]);
}

#[test]
fn concurrent_writers_lose_nothing_across_shards() {
    let directory = tempdir().unwrap();
    let shared = Log::open(directory.path()).unwrap();
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                for _ in 0..260 {
                    let log = Log::open(directory.path()).unwrap();
                    log.append(SCOPE, "test", &0).unwrap();
                    shared.append(SCOPE, "test", &0).unwrap();
                }
            });
        }
    });
    drop(shared);
    let report = verify(directory.path()).unwrap();
    assert_eq!((report.segments, report.records), (1041, 1040 * 4 + 2));
    let log = Log::open(directory.path()).unwrap();
    assert_eq!(log.retain_since(SystemTime::now() + DAY).unwrap(), 1041);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    assert_eq!(verify(directory.path()).unwrap().pruned, 1041);
}

#[test]
fn any_changed_byte_shows() {
    let directory = log_of(3);
    let original = fs::read(path(&directory, 2)).unwrap();
    for index in 0..original.len() {
        let mut changed = original.clone();
        changed[index] ^= 1;
        fs::write(path(&directory, 2), changed).unwrap();
        assert!(verify(directory.path()).is_err(), "byte {index}");
    }
}

#[test]
fn removed_moved_and_added_lines_are_named() {
    let check = |change: fn(&mut Vec<String>), number, line| {
        let directory = log_of(3);
        edit(&directory, 2, change);
        assert_broken(&directory, number, line);
    };
    check(|it| drop(it.remove(0)), 2, 1);
    check(|it| drop(it.remove(1)), 2, 2);
    check(|it| it.swap(1, 2), 2, 2);
    check(|it| it.push(it[1].clone()), 2, 4);
    check(|it| it.push("{".into()), 2, 4);
    check(|it| it.truncate(2), 3, 1);
    check(Vec::clear, 3, 1);
}

#[test]
fn removed_and_renumbered_segments_are_named() {
    for number in [1, 2] {
        let directory = log_of(3);
        fs::remove_file(path(&directory, number)).unwrap();
        assert_broken(&directory, number, 1);
        fs::rename(path(&directory, number + 1), path(&directory, number)).unwrap();
        assert_broken(&directory, number, 1);
    }
}

#[test]
fn killed_writers_are_reported_and_the_chain_goes_on_past_them() {
    let directory = log_of(1);
    edit(&directory, 1, |it| it[2].truncate(20));
    File::create(path(&directory, 2)).unwrap();
    drop(Log::open(directory.path()).unwrap());
    let report = verify(directory.path()).unwrap();
    assert_eq!((report.segments, report.open, report.torn), (3, 2, 1));
    edit(&directory, 1, |it| it.truncate(1));
    assert_broken(&directory, 3, 1);
}

#[test]
fn a_long_line_is_damage_that_stops_neither_readers_nor_writers() {
    let directory = log_of(1);
    let mut file = File::options()
        .append(true)
        .open(path(&directory, 1))
        .unwrap();
    writeln!(file, "{}", "x".repeat(3 * MAX_RECORD_BYTES)).unwrap();
    drop(Log::open(directory.path()).unwrap());
    let read = read(directory.path(), Filter::default()).unwrap();
    assert_eq!(
        Vec::from_iter(read.map(|it| it.is_ok())),
        [true, true, true, false, true, true]
    );
    assert_broken(&directory, 1, 4);
}

#[test]
fn an_unreadable_segment_does_not_stop_writers() {
    let directory = log_of(2);
    let set_mode = |mode| fs::set_permissions(path(&directory, 2), PermissionsExt::from_mode(mode));
    set_mode(0).unwrap();
    drop(Log::open(directory.path()).unwrap());
    set_mode(0o600).unwrap();
    assert_eq!(verify(directory.path()).unwrap().segments, 3);
}

#[test]
fn records_that_would_break_the_log_are_refused() {
    let directory = tempdir().unwrap();
    let log = Log::open(directory.path()).unwrap();
    let deep = (0..200).fold(Value::Null, |it, _| json!([it]));
    assert!(log.append(SCOPE, "test", &deep).is_err());
    assert!(
        log.append(SCOPE, "test", &"x".repeat(MAX_RECORD_BYTES))
            .is_err()
    );
    assert!(
        log.append(SCOPE, "log", &json!({ "action": "closed" }))
            .is_err()
    );
    log.append(SCOPE, "test", &"a\nb").unwrap();
    assert_eq!(verify(directory.path()).unwrap().records, 2);
}

#[test]
fn a_writer_moves_on_at_16_mib_and_names_the_end_of_its_last_segment() {
    let directory = tempdir().unwrap();
    let log = Log::open(directory.path()).unwrap();
    drop(Log::open(directory.path()).unwrap());
    for _ in 0..18 {
        log.append(SCOPE, "test", &"x".repeat(1_000_000)).unwrap();
    }
    drop(Log::open(directory.path()).unwrap());
    let report = verify(directory.path()).unwrap();
    assert_eq!((report.segments, report.open), (4, 1));
    edit(&directory, 1, |it| it.truncate(1));
    assert_broken(&directory, 3, 1);
}

#[test]
fn retention_spares_what_is_new_or_open_and_explains_only_its_own_removals() {
    let directory = log_of(2);
    let running = Log::open(directory.path()).unwrap();
    drop(Log::open(directory.path()).unwrap());
    let log = Log::open(directory.path()).unwrap();
    assert_eq!(log.retain_since(SystemTime::now() - DAY).unwrap(), 0);
    assert_eq!(log.retain_since(SystemTime::now() + DAY).unwrap(), 2);
    drop(running);
    assert_eq!(verify(directory.path()).unwrap().segments, 3);
    fs::remove_file(path(&directory, 3)).unwrap();
    assert_broken(&directory, 3, 1);
}

#[test]
fn retention_takes_an_open_segment_once_no_writer_can_have_it() {
    let directory = log_of(1);
    let abandoned = File::create(path(&directory, 2)).unwrap();
    let log = Log::open(directory.path()).unwrap();
    assert_eq!(log.retain_since(SystemTime::now() + DAY).unwrap(), 1);
    abandoned.set_modified(SystemTime::now() - 3 * DAY).unwrap();
    assert_eq!(log.retain_since(SystemTime::now()).unwrap(), 1);
    assert_eq!(verify(directory.path()).unwrap().pruned, 2);
}

#[test]
fn digests_and_excerpts_describe_the_whole_of_their_data() {
    let sha256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    let mut digest = Digest::default();
    digest.update(b"a");
    digest.update(b"bc");
    assert_eq!(json!(digest), json!({ "bytes": 3, "sha256": sha256 }));
    assert_eq!(
        json!(Excerpt::of(b"abc")),
        json!({ "bytes": 3, "sha256": sha256, "text": "abc" })
    );
    let long = json!(Excerpt::of(&[0xff; 40_000]));
    assert_eq!(long["bytes"], 40_000);
    assert_eq!(long["text"], "\u{fffd}".repeat(32 << 10));
}
