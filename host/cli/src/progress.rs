//! Shows a long build's progress on standard error: a bar on a terminal, and lines elsewhere.

use std::io::{self, IsTerminal};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use keiki_sandbox::{Build, Progress};

use crate::notice;
use crate::signals::Signals;

/// A log gets a line at each such share of a counted step.
const LOGGED_PERCENT: u64 = 20;

/// Runs `work` with a build that shows its progress and that a signal cancels. One that finds
/// everything cached shows nothing.
pub(crate) fn watch<T>(signals: &Signals, work: impl FnOnce(&Build<'_>) -> T) -> T {
    let display = Mutex::new(Display::default());
    let report = |progress: Progress<'_>| {
        display
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .show(progress);
    };
    work(&Build::new(&signals.cancel, &report))
}

#[derive(Default)]
struct Display {
    step: String,
    logged_percent: u64,
    bar: Option<ProgressBar>,
}

impl Display {
    fn show(&mut self, Progress { step, count, .. }: Progress<'_>) {
        if step != self.step {
            *self = Self::default();
            self.step = step.into();
            notice(step);
        }
        let Some((done, total)) = count else { return };
        let percent = (done * 100).checked_div(total).unwrap_or(0);
        if io::stderr().is_terminal() {
            self.bar.get_or_insert_with(bar).set_position(percent);
        } else if percent >= self.logged_percent + LOGGED_PERCENT {
            self.logged_percent = percent - percent % LOGGED_PERCENT;
            notice(format_args!("{step}: {percent}%"));
        }
    }
}

fn bar() -> ProgressBar {
    let style = ProgressStyle::with_template("       {bar:40} {pos}%, {elapsed}");
    let bar =
        ProgressBar::new(100).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.enable_steady_tick(Duration::from_millis(500));
    bar
}
