//! Makes, uses and ends sandboxes, while monitors, launchers and their owner are killed at random.
//!
//! No answer may be wrong, and nothing may be left. `KEIKI_SOAK_CYCLES` sets the length, and
//! `KEIKI_SOAK_SEED` the choice of victims.

#![expect(clippy::unwrap_used, reason = "this is how tests fail")]

mod census;
mod owner;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, SystemTime};
use std::{env, thread};

use keiki_emulator::{Choice, Emulator, Placement, choose, shell_status};
use keiki_sandbox::{Build, Home, Template};
use rustix::process::{self, Pid, PidfdFlags, Signal};

use self::census::Ground;
use self::owner::Report;

const OWNER: &str = "--owner";
const SHORT_RUN_CYCLES: u64 = 32;
/// A kill lands at most this long after the last cycle has ended, so anywhere in the next.
const MAX_DELAY_MICROSECONDS: u64 = 300_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Victim {
    Owner,
    Launcher,
    Monitor,
}

struct Soak {
    cycles: u64,
    dice: fastrand::Rng,
    answered: u64,
    failed: u64,
    kills: BTreeMap<Victim, u64>,
}

fn number(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |it| it.parse().unwrap())
}

fn main() -> ExitCode {
    if env::args().any(|it| it == OWNER) {
        owner::main();
    }
    let (home, build) = (Home::from_env().unwrap(), Build::unattended());
    let template = Template::open_or_build(&home, "python", &build).unwrap();
    let choice = env::var("KEIKI_HOST").map_or(Choice::Auto, |it| it.parse().unwrap());
    if choose(choice).unwrap() != Placement::Here {
        let command = keiki_emulator::Command {
            writable: vec![home.path().into()],
            ..keiki_emulator::Command::new(env::current_exe().unwrap())
        };
        let emulator = Emulator::prepare(&home.cache(), &build).unwrap();
        return shell_status(emulator.run(&command).unwrap()).into();
    }
    drop(template.warm(&template.machine(), &build).unwrap());

    let ground = Ground::new(&home);
    let mut soak = Soak {
        cycles: number("KEIKI_SOAK_CYCLES", SHORT_RUN_CYCLES),
        dice: fastrand::Rng::with_seed(number("KEIKI_SOAK_SEED", 1)),
        answered: 0,
        failed: 0,
        kills: BTreeMap::new(),
    };
    // The first fills the host's caches, and the last sweeps up after the killed.
    soak.run_owner(&ground, true);
    let before = ground.assert_nothing_is_left();
    while soak.done() < soak.cycles {
        soak.run_owner(&ground, false);
    }
    census::wait_for_orphans();
    soak.run_owner(&ground, true);
    let after = ground.assert_nothing_is_left();
    census::assert_the_kernel_has_not_grown(before, after);

    let Soak {
        answered,
        failed,
        kills,
        ..
    } = soak;
    println!("soak: {answered} right answers, {failed} failed cycles, and kills of {kills:?}");
    assert_eq!(kills.len(), 3, "not every kind of process was killed");
    assert!(answered > failed);
    ExitCode::SUCCESS
}

impl Soak {
    fn done(&self) -> u64 {
        self.answered + self.failed
    }

    /// Lets an owner work until it is killed. If it is `spared`, it only does each kind of cycle once.
    fn run_owner(&mut self, ground: &Ground, spared: bool) {
        let mut command = Command::new(env::current_exe().unwrap());
        ground.lend_to(command.arg(OWNER));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = child.unwrap();
        let (owner, last) = (Pid::from_child(&child), self.done() + owner::KINDS);
        let mut killed: Vec<(Pid, SystemTime)> = Vec::new();
        for line in BufReader::new(child.stdout.take().unwrap()).lines() {
            match serde_json::from_str(&line.unwrap()).unwrap() {
                Report::Answered => self.answered += 1,
                Report::Failed {
                    why,
                    began,
                    monitor,
                } => {
                    let is_excused = (killed.iter())
                        .any(|(pid, time)| *time >= began || monitor == Some(pid.as_raw_pid()));
                    assert!(
                        is_excused,
                        "a cycle failed with nothing of it killed: {why}"
                    );
                    self.failed += 1;
                }
            }
            if self.done().is_multiple_of(500) {
                println!("soak: {} cycles; {}", self.done(), ground.describe());
            }
            if self.done() >= if spared { last } else { self.cycles } {
                child.stdin.take();
            } else if !spared && let Some(victim) = self.choose() {
                thread::sleep(Duration::from_micros(
                    self.dice.u64(..MAX_DELAY_MICROSECONDS),
                ));
                killed.extend(self.kill(owner, victim).map(|pid| (pid, SystemTime::now())));
            }
        }
        let status = child.wait().unwrap();
        assert!(
            status.success() || status.signal() == Some(libc::SIGKILL),
            "{status}"
        );
    }

    /// In a long run, owners and launchers live long enough for a leak in them to show.
    fn choose(&mut self) -> Option<Victim> {
        let odds = [
            (Victim::Owner, (self.cycles / 8).max(64)),
            (Victim::Launcher, (self.cycles / 24).max(32)),
            (Victim::Monitor, 4),
        ];
        let is_overdue =
            |victim| !self.kills.contains_key(&victim) && self.done() > self.cycles / 2;
        let overdue = odds.iter().rev().find(|it| is_overdue(it.0));
        let drawn = odds.iter().find(|it| self.dice.u64(..it.1) == 0);
        overdue.or(drawn).map(|it| it.0)
    }

    fn kill(&mut self, owner: Pid, victim: Victim) -> Option<Pid> {
        let candidates = || {
            let children =
                |parents: Vec<Pid>| parents.into_iter().flat_map(census::children).collect();
            (0..victim as usize).fold(vec![owner], |parents, _| children(parents))
        };
        let pid = self.dice.choice(candidates())?;
        // An id that is still our descendant's after it has been opened is no other process's.
        let handle = process::pidfd_open(pid, PidfdFlags::empty());
        let is_killed = handle.is_ok_and(|handle| {
            candidates().contains(&pid) && process::pidfd_send_signal(handle, Signal::KILL).is_ok()
        });
        if is_killed {
            *self.kills.entry(victim).or_default() += 1;
        }
        is_killed.then_some(pid)
    }
}
