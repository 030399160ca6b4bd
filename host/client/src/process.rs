//! A command in a sandbox, in the Connect protocol.

use std::collections::BTreeMap;
use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use ureq::BodyReader;

use crate::remote::DAEMON_PORT;
use crate::service::text_at;
use crate::{Error, Remote, Result};

const END_OF_STREAM: u8 = 2;
const MAX_MESSAGE_BYTES: usize = 16 << 20;

/// What to run.
#[derive(Clone, Debug, Default)]
pub struct Command {
    /// A program and its arguments.
    pub argv: Vec<String>,
    /// Variables to add to the sandbox's.
    pub env: BTreeMap<String, String>,
    /// Whom it runs as, if not the template's user.
    pub user: Option<String>,
    /// Where it starts.
    pub directory: Option<String>,
    /// Whether it will be given input.
    pub has_input: bool,
    /// The rows and columns of its terminal, if it has one.
    pub terminal: Option<(u16, u16)>,
}

/// What a command does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// It has written to standard output, or to its terminal.
    Stdout(Vec<u8>),
    /// It has written to standard error.
    Stderr(Vec<u8>),
    /// It has ended, with this status as a shell would give it.
    Ended(u8),
}

/// A command's events. Dropping this leaves it running.
pub struct Running {
    stream: BodyReader<'static>,
    /// For other threads too.
    pub process: Process,
}

/// The way to a running command.
#[derive(Clone)]
pub struct Process {
    sandbox: Remote,
    pid: Value,
}

impl Remote {
    /// Returns once the command is running.
    pub fn start(&self, command: &Command) -> Result<Running> {
        let (program, args) = (command.argv.split_first())
            .ok_or_else(|| Error::Invalid("a command needs a program".into()))?;
        let message = json!({
            "process": {"cmd": program, "args": args, "envs": command.env, "cwd": command.directory},
            "pty": command.terminal.map(size),
            "stdin": command.has_input,
        })
        .to_string();
        let login = command
            .user
            .as_ref()
            .map(|it| format!("Basic {}", BASE64_STANDARD.encode(format!("{it}:"))));
        let mut headers = vec![("content-type", "application/connect+json")];
        headers.extend(login.as_deref().map(|it| ("authorization", it)));
        let body = [
            &[0][..],
            &(message.len() as u32).to_be_bytes(),
            message.as_bytes(),
        ]
        .concat();
        let answer = self.send(
            DAEMON_PORT,
            "POST",
            "/process.Process/Start",
            &headers,
            body,
        )?;
        let mut stream = answer.into_body().into_reader();
        loop {
            if let Some(pid) = message_of(&mut stream)?.pointer("/event/start/pid") {
                let process = Process {
                    sandbox: self.clone(),
                    pid: pid.clone(),
                };
                return Ok(Running { stream, process });
            }
        }
    }
}

impl Running {
    /// Waits for the next event. There is none after [`Event::Ended`].
    pub fn event(&mut self) -> Result<Event> {
        loop {
            let message = message_of(&mut self.stream)?;
            let bytes = |name| {
                let text = message.pointer("/event/data")?.get(name)?.as_str()?;
                Some(BASE64_STANDARD.decode(text).map_err(Error::malformed))
            };
            if let Some(bytes) = bytes("stdout").or_else(|| bytes("pty")) {
                return bytes.map(Event::Stdout);
            } else if let Some(bytes) = bytes("stderr") {
                return bytes.map(Event::Stderr);
            } else if let Some(end) = message.pointer("/event/end") {
                const KILLED: u8 = 137;
                let status = text_at(end, "/status")?;
                let number = |prefix| status.strip_prefix(prefix)?.parse::<u8>().ok();
                let signal = || number("signal ")?.checked_add(128);
                return Ok(Event::Ended(
                    number("exit status ").or_else(signal).unwrap_or(KILLED),
                ));
            }
        }
    }
}

impl Process {
    /// Waits until the command has room for `bytes`.
    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.ask(
            "SendInput",
            "input",
            json!({"stdin": BASE64_STANDARD.encode(bytes)}),
        )
    }

    /// Ends its input.
    pub fn close_input(&self) -> Result<()> {
        self.ask("CloseStdin", "input", Value::Null)
    }

    /// Gives its terminal so many rows and columns.
    pub fn resize(&self, terminal: (u16, u16)) -> Result<()> {
        self.ask("Update", "pty", size(terminal))
    }

    /// Sends it SIGTERM.
    pub fn terminate(&self) -> Result<()> {
        self.ask("SendSignal", "signal", "SIGNAL_SIGTERM".into())
    }

    fn ask(&self, method: &str, field: &str, value: Value) -> Result<()> {
        let message = json!({"process": {"pid": self.pid}, field: value});
        self.sandbox
            .ask(&format!("/process.Process/{method}"), &message)
            .map(drop)
    }
}

fn size((rows, columns): (u16, u16)) -> Value {
    json!({"size": {"rows": rows, "cols": columns}})
}

fn message_of(stream: &mut impl Read) -> Result<Value> {
    let mut head = [0; 5];
    stream.read_exact(&mut head)?;
    let [flags, length @ ..] = head;
    let length @ ..=MAX_MESSAGE_BYTES = u32::from_be_bytes(length) as usize else {
        return Err(Error::malformed("a message is too long"));
    };
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes)?;
    let message: Value = serde_json::from_slice(&bytes).map_err(Error::malformed)?;
    match flags & END_OF_STREAM {
        0 => Ok(message),
        _ => Err(Error::refused(
            message.get("error").unwrap_or_default(),
            "the command's events have ended early",
        )),
    }
}
