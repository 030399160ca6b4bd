//! What `keiki run` prints: the job's own bytes as they come, or one JSON object at the end.

use std::io::{self, ErrorKind};
use std::time::Instant;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keiki_audit::Digests;
use keiki_sandbox::{Captured, CellResult, Error, Outcome, Reason, ResultReader, Stream, egress};
use serde_json::{Value, json};

use super::artifacts::Artifacts;
use super::keep::Kept;
use super::output::write_all;
use crate::signals::Signals;
use crate::{FAILURE, notice};

pub(super) struct Report {
    json: bool,
    pub(super) run_id: Option<String>,
    pub(super) host: Option<&'static str>,
    pub(super) kept: Kept,
    pub(super) artifacts: Artifacts,
    pub(super) denied: Vec<egress::Event>,
    pub(super) digests: Digests,
    reader: ResultReader,
    raised: Option<CellResult>,
    began: Instant,
    loaded: Option<Instant>,
    stdout: Captured,
    stderr: Captured,
    results: Captured,
}

impl Report {
    pub(super) fn new(json: bool) -> Self {
        Self {
            json,
            run_id: None,
            host: None,
            kept: Kept::default(),
            artifacts: Artifacts::default(),
            reader: ResultReader::default(),
            denied: Vec::new(),
            digests: Digests::default(),
            raised: None,
            began: Instant::now(),
            loaded: None,
            stdout: Captured::default(),
            stderr: Captured::default(),
            results: Captured::default(),
        }
    }

    /// Notes that the snapshot is ready to be cloned.
    pub(super) fn loaded(&mut self) {
        self.loaded = Some(Instant::now());
    }

    pub(super) fn output(
        &mut self,
        stream: Stream,
        bytes: &[u8],
        signals: &Signals,
    ) -> io::Result<()> {
        self.digests.update(stream, bytes);
        match (stream, self.json) {
            (Stream::Stdout, false) => return write_all(io::stdout(), bytes, signals),
            (Stream::Stderr, false) => return write_all(io::stderr(), bytes, signals),
            (Stream::Stdout, true) => self.stdout.push(bytes),
            (Stream::Stderr, true) => self.stderr.push(bytes),
            (Stream::Results, _) => return self.show(bytes, signals),
            _ => {}
        }
        Ok(())
    }

    fn show(&mut self, bytes: &[u8], signals: &Signals) -> io::Result<()> {
        if self.json {
            self.results.push(bytes);
        }
        for result in self.reader.push(bytes) {
            self.artifacts.save(&result)?;
            if let Some(text) = result.text().filter(|_| !self.json) {
                write_all(io::stdout(), format!("{text}\n").as_bytes(), signals)?;
            }
            if matches!(result, CellResult::Error { .. }) {
                self.raised.get_or_insert(result);
            }
        }
        Ok(())
    }

    pub(super) fn print(&self, outcome: &Outcome, signals: &Signals) -> Result<()> {
        self.artifacts.tell(self.json);
        if !self.json {
            self.explain(outcome);
            return Ok(());
        }
        let not_started = outcome.error.as_ref().map(|why| failure("StartError", why));
        let error = not_started.or_else(|| self.raised.as_ref().map(exception));
        let text = self.object(outcome.status, json!(outcome.reason), error);
        match write_all(io::stdout(), text.as_bytes(), signals) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot write the result"),
        }
    }

    fn explain(&self, outcome: &Outcome) {
        match (&outcome.error, outcome.reason) {
            (Some(error), _) => notice(error),
            (_, Reason::Timeout) => notice("the job ran out of time"),
            (_, Reason::Oom) => notice("the job ran out of memory; --memory gives it more"),
            _ => {}
        }
        if outcome.interpreter_restarted {
            notice("the interpreter had died, so the code ran without its earlier variables");
        }
        if self.reader.skipped() > 0 {
            let limit = ResultReader::MAX_BYTES >> 20;
            notice(format_args!(
                "a result is over {limit} MiB and is not shown; print it"
            ));
        }
    }

    /// With `--json`, a failure of keiki's own is an object too.
    pub(super) fn print_failure(&self, error: &anyhow::Error, signals: &Signals) {
        if self.json {
            let signal_status = signals.status();
            let reason = match (signal_status, error.downcast_ref()) {
                (Some(_), _) => json!(Reason::Signal),
                (_, Some(Error::Crashed { .. } | Error::Monitor(_))) if self.run_id.is_some() => {
                    json!("crashed")
                }
                _ => Value::Null,
            };
            let error = failure("KeikiError", &format!("{error:#}"));
            let text = self.object(signal_status.unwrap_or(FAILURE), reason, Some(error));
            let _ = write_all(io::stdout(), text.as_bytes(), signals);
        }
    }

    fn object(&self, status: u8, reason: Value, error: Option<Value>) -> String {
        let milliseconds = |time: std::time::Duration| time.as_micros() as f64 / 1000.0;
        let exact = |it: &Captured| {
            str::from_utf8(&it.bytes)
                .is_err()
                .then(|| BASE64_STANDARD.encode(&it.bytes))
        };
        let mut results = self.results.cell_results();
        results.retain(|result| !matches!(result, CellResult::Error { .. }));
        let object = json!({
            "run_id": self.run_id,
            "sandbox_id": self.run_id,
            "host": self.host,
            "exit_code": status,
            "reason": reason,
            "stdout": self.stdout.text(),
            "stdout_base64": exact(&self.stdout),
            "stdout_truncated": self.stdout.truncated,
            "stderr": self.stderr.text(),
            "stderr_base64": exact(&self.stderr),
            "stderr_truncated": self.stderr.truncated,
            "results": results,
            "results_truncated": self.results.truncated,
            "artifacts": Value::from_iter(self.artifacts.saved.iter().map(|it| json!({"path": it.to_string_lossy()}))),
            "masked": self.kept.masked_json(),
            "denied": self.denied,
            "changes": self.kept.changes_json(),
            "timings": {
                "load_ms": self.loaded.map(|loaded| milliseconds(loaded - self.began)),
                "run_ms": self.loaded.map(|loaded| milliseconds(loaded.elapsed())),
                "total_ms": milliseconds(self.began.elapsed()),
            },
            "error": error,
        });
        format!("{object}\n")
    }
}

fn failure(name: &str, message: &str) -> Value {
    json!({ "name": name, "value": message, "traceback": "" })
}

fn exception(result: &CellResult) -> Value {
    let mut error = json!(result);
    error.as_object_mut().map(|fields| fields.remove("type"));
    error
}
