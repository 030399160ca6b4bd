//! The records of a job's start and end.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use keiki_sandbox::{Job, Outcome, Program, Stream};
use serde_json::{Map, Value, json};

use crate::{Digest, Excerpt};

/// The kind and the details of the record that must be written before `job` starts.
pub fn job_start(job: &Job) -> Option<(&'static str, Map<String, Value>)> {
    let directory = job.directory.as_ref().map(|it| it.to_string_lossy());
    let variables = job.env.iter().map(|it| it.0.to_string_lossy());
    let mut details = Map::new();
    let mut put = |name: &str, value| details.insert(name.into(), value);
    put("user", json!(job.user));
    put("directory", json!(directory));
    put("variables", variables.collect());
    let kind = match &job.program {
        Program::Command(argv) => {
            put("argv", words(argv));
            "command"
        }
        Program::Code(code) => {
            put("code", json!(Excerpt::of(code.as_bytes())));
            "cell"
        }
        Program::Script { name, source, args } => {
            put("code", json!(Excerpt::of(source)));
            put("argv", words(&[&[name.into()], &args[..]].concat()));
            "cell"
        }
        _ => return None,
    };
    Some((kind, details))
}

fn words(argv: &[OsString]) -> Value {
    let words = Vec::from_iter(argv.iter().map(|it| it.as_bytes()));
    json!(Excerpt::of(&words.join(&0)))
}

/// Of all that has passed to and from a job.
#[derive(Default)]
pub struct Digests {
    /// Of its input.
    pub stdin: Digest,
    stdout: Digest,
    stderr: Digest,
    results: Digest,
}

impl Digests {
    /// Takes in some of its output.
    pub fn update(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.stdout.update(bytes),
            Stream::Stderr => self.stderr.update(bytes),
            _ => self.results.update(bytes),
        }
    }

    /// The details of its `exit` record: with its outcome, or else with why it has none.
    pub fn job_end(&self, end: Result<&Outcome, &str>) -> Value {
        json!({
            "exit_code": end.ok().map(|it| it.status),
            "reason": end.map_or_else(|it| json!(it), |it| json!(it.reason)),
            "stdin": self.stdin,
            "stdout": self.stdout,
            "stderr": self.stderr,
            "results": self.results,
        })
    }
}
