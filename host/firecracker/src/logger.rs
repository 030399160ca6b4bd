//! The log, in Firecracker's form: `TIME [ID:THREAD:LEVEL:FILE:LINE] MESSAGE`.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};

use crate::error::{Context, Result, refuse};
use crate::{config, lock, metrics};

/// Room for a line of last words, which may not allocate.
const LINE_BYTES: usize = 1024;

static LOGGER: Logger = Logger(Mutex::new(State {
    id: String::new(),
    file: None,
    show_level: false,
    show_origin: false,
    module: String::new(),
    line: String::new(),
}));
static IS_DYING: AtomicBool = AtomicBool::new(false);

struct Logger(Mutex<State>);

struct State {
    id: String,
    /// Without one, standard output.
    file: Option<File>,
    show_level: bool,
    show_origin: bool,
    module: String,
    line: String,
}

pub(crate) fn start(id: &str) {
    let mut state = lock(&LOGGER.0);
    (state.id, state.line) = (id.into(), String::with_capacity(LINE_BYTES));
    // This fails only if it has been done before.
    let _ = log::set_logger(&LOGGER);
    log::set_max_level(LevelFilter::Info);
}

pub(crate) fn level(name: Option<&str>) -> Result<LevelFilter> {
    let name = name.unwrap_or("Info");
    match name.parse() {
        Ok(level) => Ok(level),
        Err(_) if name.eq_ignore_ascii_case("Warning") => Ok(LevelFilter::Warn),
        Err(_) => {
            refuse!("{name:?} is no log level; use Off, Error, Warning, Info, Debug or Trace")
        }
    }
}

/// What `settings` leaves out stays as it was, except that the level goes back to its default.
pub(crate) fn configure(settings: config::Logger) -> Result<()> {
    let level = level(settings.level.as_deref())?;
    let file = settings.log_path.as_deref().map(open_output).transpose()?;
    let state = &mut *lock(&LOGGER.0);
    log::set_max_level(level);
    state.file = file.or(state.file.take());
    state.show_level = settings.show_level.unwrap_or(state.show_level);
    state.show_origin = settings.show_log_origin.unwrap_or(state.show_origin);
    if let Some(module) = settings.module {
        state.module = module;
    }
    Ok(())
}

/// Opens a file or a FIFO so that neither that nor a write ever waits for a reader.
pub(crate) fn open_output(path: &Path) -> Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .append(true)
        .create(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options.open(path).cannot_at("open", path)
}

/// From now on a line is dropped if another is being written, perhaps by the same thread.
pub(crate) fn stop_waiting() {
    IS_DYING.store(true, Ordering::SeqCst);
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let state = match IS_DYING.load(Ordering::SeqCst) {
            true => self.0.try_lock().ok(),
            false => Some(lock(&self.0)),
        };
        let Some(mut state) = state.filter(|it| record.target().starts_with(&it.module)) else {
            return;
        };
        let _ = state.format(record, SystemTime::now());
        let line = state.line.as_bytes();
        let written = match &state.file {
            Some(file) => { file }.write(line).ok(),
            None => rustix::io::write(rustix::stdio::stdout(), line).ok(),
        };
        if written != Some(line.len()) {
            metrics::MISSED_LOG_LINES.add(1);
        }
    }

    fn flush(&self) {}
}

impl State {
    fn format(&mut self, record: &Record<'_>, now: SystemTime) -> fmt::Result {
        let line = &mut self.line;
        line.clear();
        write!(line, "{}", humantime::format_rfc3339_nanos(now))?;
        // The form has no place for the zone, which is UTC.
        line.pop();
        write!(
            line,
            " [{}:{}",
            self.id,
            std::thread::current().name().unwrap_or("-")
        )?;
        if self.show_level {
            write!(line, ":{}", record.level())?;
        }
        if self.show_origin {
            write!(
                line,
                ":{}:{}",
                record.file().unwrap_or("?"),
                record.line().unwrap_or(0)
            )?;
        }
        write!(OneLine(line), "] {}", record.args())?;
        line.write_char('\n')
    }
}

/// Keeps a message from forging a line or driving a terminal.
struct OneLine<'a>(&'a mut String);

impl fmt::Write for OneLine<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            match character.is_control() {
                true => self.0.extend(character.escape_default()),
                false => self.0.push(character),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_stays_on_its_line() {
        let mut state = State {
            id: "vm-1".into(),
            file: None,
            show_level: true,
            show_origin: true,
            module: String::new(),
            line: String::new(),
        };
        let mut record = Record::builder();
        let record = record
            .args(format_args!("a\nb\x1b"))
            .file(Some("f.rs"))
            .line(Some(7))
            .build();
        state.format(&record, SystemTime::UNIX_EPOCH).unwrap();
        assert!(
            state
                .line
                .starts_with("1970-01-01T00:00:00.000000000 [vm-1:")
        );
        assert!(
            state.line.ends_with(":INFO:f.rs:7] a\\nb\\u{1b}\n"),
            "{}",
            state.line
        );
    }
}
