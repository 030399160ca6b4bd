//! Builds entries in temporary caches.

#![cfg(test)]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use keiki_toolchain::cache::{Workshop, get_or_build};
use keiki_toolchain::{Error, Job, Progress};
use tempfile::TempDir;

fn names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

fn write_result(workshop: &Workshop) -> Result<(), Error> {
    fs::write(workshop.scratch.join("litter"), "").unwrap();
    fs::write(workshop.output.join("result"), "").unwrap();
    Ok(())
}

fn expect_cached(cache: &TempDir, job: &Job<'_>) -> Result<PathBuf, Error> {
    get_or_build(cache.path(), "a", job, |_| panic!("built twice"))
}

#[test]
fn an_entry_is_built_once_and_holds_only_the_output() {
    let (cache, job) = (TempDir::new().unwrap(), Job::unattended());
    let entry = get_or_build(cache.path(), "a", &job, write_result).unwrap();
    assert_eq!(expect_cached(&cache, &job).unwrap(), entry);
    assert_eq!(names(&cache), ["a"]);
    assert_eq!(names(entry), ["result"]);
}

#[test]
fn a_failed_build_leaves_nothing() {
    let cache = TempDir::new().unwrap();
    let result = get_or_build(cache.path(), "a", &Job::unattended(), |workshop| {
        write_result(workshop).and(Err(Error::Cancelled))
    });
    assert!(result.is_err());
    assert!(names(&cache).is_empty());
}

#[test]
fn a_build_sweeps_what_killed_builds_left_and_spares_live_ones() {
    let (cache, job) = (TempDir::new().unwrap(), Job::unattended());
    for stale in ["a.partial/output/stale", "old.partial/scratch"] {
        fs::create_dir_all(cache.path().join(stale)).unwrap();
    }
    let entry = get_or_build(cache.path(), "a", &job, |workshop| {
        write_result(workshop)?;
        get_or_build(cache.path(), "b", &job, write_result).map(drop)
    });
    assert_eq!(names(entry.unwrap()), ["result"]);
    assert_eq!(names(&cache), ["a", "b"]);
}

#[test]
fn a_second_build_waits_for_the_first_and_shares_its_result() {
    let cache = TempDir::new().unwrap();
    let (sender, waiting) = mpsc::channel();
    let (cancel, report) = (AtomicBool::new(false), |_: Progress<'_>| {
        sender.send(()).unwrap();
    });
    let job = Job::new(&cancel, &report);
    thread::scope(|scope| {
        get_or_build(cache.path(), "a", &Job::unattended(), |workshop| {
            scope.spawn(|| assert_eq!(names(expect_cached(&cache, &job).unwrap()), ["result"]));
            waiting.recv().unwrap();
            write_result(workshop)
        })
        .unwrap();
    });
    assert_eq!(names(&cache), ["a"]);
}

#[test]
fn a_waiting_build_can_be_cancelled_without_harming_the_other() {
    let cache = TempDir::new().unwrap();
    let cancel = AtomicBool::new(false);
    let give_up = |_: Progress<'_>| cancel.store(true, Ordering::Relaxed);
    let entry = get_or_build(cache.path(), "a", &Job::unattended(), |workshop| {
        let second = expect_cached(&cache, &Job::new(&cancel, &give_up));
        assert!(matches!(second, Err(Error::Cancelled)));
        write_result(workshop)
    });
    assert_eq!(names(entry.unwrap()), ["result"]);
}
