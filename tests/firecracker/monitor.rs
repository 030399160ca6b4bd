//! A monitor's process, its API and its console.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub(super) const VMM: &str = env!("CARGO_BIN_EXE_keiki-vmm");
pub(super) const JAILER: &str = env!("CARGO_BIN_EXE_keiki-jailer");
/// Enough for a distribution's boot on a busy emulated host.
pub(super) const PATIENCE: Duration = Duration::from_secs(600);

/// Waits for something that gives no event.
#[track_caller]
pub(super) fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Debug)]
pub(super) struct Answer {
    pub(super) status: u16,
    pub(super) is_deprecated: bool,
    pub(super) body: String,
}

pub(super) fn request(socket: &Path, call: &str, body: &str) -> Answer {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream
        .write_all(
            format!(
                "{call} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )
        .unwrap();
    let mut reader = BufReader::new(stream);
    let head = Vec::from_iter(
        (&mut reader)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty()),
    );
    let length = head
        .iter()
        .find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
    Answer {
        status: head.first().map_or(0, |line| line[9..12].parse().unwrap()),
        is_deprecated: head.contains(&"Deprecation: true".into()),
        body: std::io::read_to_string(reader.take(length.unwrap_or(0))).unwrap(),
    }
}

/// It runs in a directory of its own, with the files `api`, `log` and `metrics`.
pub(super) struct Monitor {
    pub(super) child: Child,
    directory: TempDir,
    console: Mutex<Receiver<Vec<u8>>>,
    /// What the console has said since the last text that was expected.
    said: String,
}

impl Monitor {
    pub(super) fn new() -> Self {
        Self::run(VMM, &[])
    }

    pub(super) fn run(program: impl AsRef<Path>, args: &[&str]) -> Self {
        let mut command = Command::new(program.as_ref());
        command.args([
            "--api-sock",
            "api",
            "--log-path",
            "log",
            "--metrics-path",
            "metrics",
        ]);
        Self::spawn(command.args(args))
    }

    pub(super) fn spawn(command: &mut Command) -> Self {
        let directory = tempfile::tempdir().unwrap();
        command
            .current_dir(&directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let (mut child, (sender, console)) = (command.spawn().unwrap(), channel());
        let (mut output, mut bytes) = (child.stdout.take().unwrap(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = output.read(&mut bytes) {
                let _ = sender.send(bytes[..len].to_vec());
            }
        });
        let mut monitor = Self {
            child,
            directory,
            console: Mutex::new(console),
            said: String::new(),
        };
        until(|| {
            assert_eq!(monitor.child.try_wait().unwrap(), None);
            UnixStream::connect(monitor.path("api")).ok()
        });
        monitor
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub(super) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub(super) fn call(&self, call: &str, body: &Value) -> Answer {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        request(&self.path("api"), call, &body)
    }

    #[track_caller]
    pub(super) fn send(&self, call: &str, body: Value) {
        let answer = self.call(call, &body);
        assert_eq!(answer.status, 204, "{call}: {}", answer.body);
    }

    #[track_caller]
    pub(super) fn get(&self, path: &str) -> Value {
        let answer = self.call(&format!("GET {path}"), &Value::Null);
        assert_eq!(answer.status, 200, "{path}: {}", answer.body);
        serde_json::from_str(&answer.body).unwrap()
    }

    #[track_caller]
    pub(super) fn assert_refuses(&self, call: &str, body: Value, words: &str) {
        let answer = self.call(call, &body);
        assert!(
            answer.status == 400 && answer.body.contains(words),
            "{answer:?}"
        );
    }

    #[track_caller]
    pub(super) fn act(&self, action: &str) {
        self.send("PUT /actions", json!({"action_type": action}));
    }

    #[track_caller]
    pub(super) fn set_state(&self, state: &str) {
        self.send("PATCH /vm", json!({"state": state}));
    }

    /// The sum of one metric over all flushes, a new one included.
    pub(super) fn metric(&self, section: &str, key: &str) -> u64 {
        self.act("FlushMetrics");
        let value = |line: &str| {
            serde_json::from_str::<Value>(line).unwrap()[section][key]
                .as_u64()
                .unwrap()
        };
        self.read("metrics").lines().map(value).sum()
    }

    pub(super) fn type_in(&mut self, text: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(text.as_bytes())
            .unwrap();
    }

    /// Waits for the console to say `text`, and returns what it said before that.
    #[track_caller]
    pub(super) fn expect(&mut self, text: &str) -> String {
        while !self.said.contains(text) {
            match self.console.get_mut().unwrap().recv_timeout(PATIENCE) {
                Ok(bytes) => self.said += &String::from_utf8_lossy(&bytes).replace('\r', ""),
                Err(_) => panic!("the console never said {text:?}: {}", self.said),
            }
        }
        let (before, after) = self
            .said
            .split_once(text)
            .map(|(a, b)| (a.to_owned(), b.to_owned()))
            .unwrap();
        self.said = after;
        before
    }

    pub(super) fn exit_code(&mut self) -> Option<i32> {
        until(|| self.child.try_wait().unwrap()).code()
    }

    /// Its threads' names, and their seccomp modes.
    pub(super) fn threads(&self) -> Vec<(String, String)> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let mut threads = Vec::from_iter(threads.map(|thread| {
            let path = thread.unwrap().path().join("status");
            (status(&path, "Name"), status(&path, "Seccomp"))
        }));
        threads.sort();
        threads
    }
}

/// A field of a `status` file in `/proc`.
pub(super) fn status(path: impl AsRef<Path>, name: &str) -> String {
    let text = fs::read_to_string(path).unwrap();
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .unwrap()
        .trim()
        .into()
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            let console = String::from_utf8_lossy(&Vec::from_iter(
                self.console.get_mut().unwrap().try_iter().flatten(),
            ))
            .into_owned();
            eprintln!(
                "{}{console}\n{}",
                self.said,
                fs::read_to_string(self.path("log")).unwrap_or_default()
            );
        }
    }
}
