//! The process that uses the library. It goes on until its input ends, and panics at a wrong answer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io, thread};

use keiki_sandbox::{Build, Home, Job, Options, Pool, Result, Sandbox, Snapshot, Template};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, getpid};
use serde::{Deserialize, Serialize};

use crate::census::{self, Usage};

/// Cycles differ by their number's remainder.
pub(crate) const KINDS: u64 = 8;
const CYCLES_PER_CENSUS: u64 = 4 * KINDS;
const TEARDOWN_TIME: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    Answered,
    Failed {
        why: String,
        began: SystemTime,
        /// It may have been killed earlier, in the pool.
        monitor: Option<i32>,
    },
}

pub(crate) fn main() -> ! {
    let template = Template::open(&Home::from_env().unwrap(), "python").unwrap();
    let snapshot = template.warm(&template.machine(), &Build::unattended());
    let snapshot = snapshot.unwrap();
    let pool = Pool::new(snapshot.clone(), 1).unwrap();
    let mut first_seen = BTreeMap::new();
    for number in 0.. {
        let (began, mut monitor) = (SystemTime::now(), None);
        let report = match cycle(&snapshot, &pool, number, &mut monitor) {
            Ok(()) => Report::Answered,
            Err(error) => Report::Failed {
                why: error.to_string(),
                began,
                monitor,
            },
        };
        println!("{}", serde_json::to_string(&report).unwrap());
        if number % CYCLES_PER_CENSUS == KINDS {
            assert_no_growth(&mut first_seen);
        }
        let stdin = io::stdin();
        if poll(
            &mut [PollFd::new(&stdin, PollFlags::IN)],
            Some(&Timespec::default()),
        ) != Ok(0)
        {
            break;
        }
    }
    drop((pool, snapshot));
    std::process::exit(0)
}

fn cycle(snapshot: &Snapshot, pool: &Pool, number: u64, monitor: &mut Option<i32>) -> Result<()> {
    let mut options = Options::default();
    options.workspace = Some(std::env::current_dir().unwrap());
    let mut sandbox = match number % 2 {
        0 => snapshot.spawn(&options)?,
        _ => pool.claim(&options)?,
    };
    *monitor = Some(sandbox.pid());
    // A clone has neither the variables nor the files of an earlier one.
    let code = format!("'n' in dir(), open('tally', 'a').write('{number}'), (n := {number}) * n");
    let (digits, square) = (number.to_string().len(), number * number);
    check(&mut sandbox, &code, &format!("(False, {digits}, {square})"))?;
    if number % KINDS == KINDS - 1 && (number / KINDS).is_multiple_of(4) {
        sandbox = sandbox.fork(1)?.remove(0);
    }
    check(
        &mut sandbox,
        "open('tally').read(), n",
        &format!("('tally {number}', {number})"),
    )?;
    assert_eq!(fs::read_to_string("tally").unwrap(), "tally ");
    if number.is_multiple_of(3) {
        sandbox.close();
    }
    Ok(())
}

fn check(sandbox: &mut Sandbox, code: &str, expected: &str) -> Result<()> {
    let output = sandbox.run(&Job::code(code))?;
    assert_eq!(output.value().as_deref(), Some(expected), "{output:?}");
    Ok(())
}

/// Compares this process and its launchers with how each first was, once teardowns have ended.
fn assert_no_growth(first_seen: &mut BTreeMap<i32, Usage>) {
    for pid in census::children(getpid()).into_iter().chain([getpid()]) {
        let deadline = Instant::now() + TEARDOWN_TIME;
        while let Some(now) = Usage::of(pid) {
            let first = *first_seen.entry(Pid::as_raw_pid(pid)).or_insert(now);
            if now.is_within(first) {
                break;
            }
            assert!(Instant::now() < deadline, "{first:?} has become {now:?}");
            thread::yield_now();
        }
    }
}
