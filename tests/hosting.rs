//! Running the tests in emulated hosts. Each has one processor, so two share a long run.

use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use keiki_emulator::{Command, Emulator, shell_status};
use keiki_sandbox::Build;
use libtest_mimic::{Arguments, Trial};

use crate::fixture;

const HOSTS: usize = 2;
/// Fewer are not worth the boots.
const MIN_SHARED_TESTS: usize = 8;
/// The hosts do not see each other's locks, so each would make the warm snapshot.
const WARMING_TEST: &str = "cells::pandas_is_loaded_before_the_first_cell";
const SLOW: Duration = Duration::from_secs(30);
const HUNG: Duration = Duration::from_secs(30 * 60);

/// Runs the tests that `arguments` choose, and returns the worst status.
pub(crate) fn share_out(arguments: &Arguments, trials: &[Trial]) -> u8 {
    let chosen = Vec::from_iter(
        trials
            .iter()
            .filter(|it| !arguments.is_filtered_out(it))
            .map(Trial::name),
    );
    let is_crowded = std::thread::available_parallelism().unwrap().get() < HOSTS;
    if chosen.len() < MIN_SHARED_TESTS
        || is_crowded
        || arguments.ignored
        || arguments.include_ignored
    {
        return in_emulated_host(std::env::args_os().skip(1));
    }
    let all = Vec::from_iter(trials.iter().map(Trial::name));
    let share = |host: usize| {
        let own = Vec::from_iter(chosen.iter().copied().skip(host).step_by(HOSTS));
        let others = all.iter().copied().filter(|it| !own.contains(it));
        // The hosts' lines would run into each other, so passes are dots.
        in_emulated_host(
            ["--quiet", "--exact"]
                .into_iter()
                .chain(others.flat_map(|it| ["--skip", it])),
        )
    };
    let warming = in_emulated_host(["--exact", WARMING_TEST]);
    std::thread::scope(|scope| {
        let hosts = Vec::from_iter((0..HOSTS).map(|host| scope.spawn(move || share(host))));
        hosts
            .into_iter()
            .map(|it| it.join().unwrap())
            .fold(warming, u8::max)
    })
}

/// Runs this program again in an emulated host, and returns its status.
pub(crate) fn in_emulated_host(args: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let home = fixture::home();
    let command = Command {
        args: args.into_iter().map(Into::into).collect(),
        writable: vec![home.path().into()],
        memory_mib: 8192,
        stdin: false,
        ..Command::new(std::env::current_exe().unwrap())
    };
    let emulator = Emulator::prepare(&home.cache(), &Build::unattended()).unwrap();
    shell_status(emulator.run(&command).unwrap())
}

/// Names the test if it is among those that make the suite slow, and ends the run if it hangs.
pub(crate) fn watched(name: &'static str, test: fn()) {
    let (began, (_running, ended)) = (Instant::now(), mpsc::channel::<()>());
    std::thread::spawn(move || {
        if ended.recv_timeout(HUNG) == Err(RecvTimeoutError::Timeout) {
            eprintln!("\n{name} hangs");
            std::process::exit(101);
        }
    });
    test();
    if began.elapsed() > SLOW {
        println!("\n{name} took {} s", began.elapsed().as_secs());
    }
}
