//! `keiki serve` from a client's side: its first result, many clients, and its own memory.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{fs, thread};

use keiki_client::{Client, Event, Remote};
use keiki_sandbox::{Options, Program};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::contenders::{Field, KEIKI, new_directory};
use crate::error::Context;
use crate::latency::{self, POOL_SIZE, SETTLE_TIME};
use crate::sample::{Measure, Sample, now};
use crate::{Error, Result, Settings, host};

const FIRST: Measure = Measure::time("create and first cell, over HTTP");
const IN_PROCESS: Measure = Measure::time("the same, through the library");
const RATE: Measure = Measure {
    name: "one-call runs by many clients",
    unit: "per second",
};
const HOLDING: Measure = Measure {
    name: "service's memory, with many sandboxes",
    unit: "MiB",
};
const STREAMING: Measure = Measure {
    name: "service's peak memory, while streaming",
    unit: "MiB",
};
/// No sandbox may end by itself.
const LIFETIME_SECONDS: u32 = 86_400;

/// The sizes of the service suite.
#[derive(Clone, Copy, Debug)]
pub struct ServiceSettings {
    /// The clients that ask at once.
    pub clients: usize,
    /// The runs that they share.
    pub calls: usize,
    /// The sandboxes that are kept alive.
    pub sandboxes: usize,
    /// The size of a file that goes in and out, and of a command's output.
    pub stream_bytes: u64,
}

/// It has a home of its own, with the usual one's templates.
struct Service {
    process: Child,
    url: String,
    key: String,
    _home: TempDir,
}

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let mut samples = first_cells(field, &Service::start(field.settings)?)?;
    samples.extend(latency::claims(field, IN_PROCESS, &Options::default())?);
    // What one measure leaves in the service's heap must not count in the next.
    for part in [many_clients, many_sandboxes, streams] {
        samples.push(part(field, &Service::start(field.settings)?)?);
    }
    Ok(samples)
}

fn first_cells(field: &Field<'_>, service: &Service) -> Result<Vec<Sample>> {
    let (client, workload) = (service.client()?, field.settings.workload());
    let Program::Code(code) = &workload.job.program else {
        return Err(keiki_sandbox::Error::Invalid(
            "the service suite runs code, and no command".into(),
        )
        .into());
    };
    let full = format!("\"}} {POOL_SIZE}\n");
    field.rounds(FIRST, field.settings.runs, |index| {
        while !client.metrics()?.ends_with(&full) {
            field.build.check()?;
            thread::sleep(SETTLE_TIME);
        }
        thread::sleep(SETTLE_TIME);
        let began = now();
        let sandbox = create(&client, field.settings)?;
        let created = ("start", now());
        let answer = sandbox.run_code(code)?;
        let marks = [created, ("guest", now())];
        workload.check_text(KEIKI, 0, &answer, &[])?;
        sandbox.kill()?;
        Ok(vec![Sample::timed(FIRST, KEIKI, index, began, &marks)])
    })
}

/// Each run has a number, which must come back as its own and in a sandbox that no other has had.
fn many_clients(field: &Field<'_>, service: &Service) -> Result<Sample> {
    let ServiceSettings { clients, calls, .. } = field.settings.service;
    let (began, next, step) = (
        now(),
        AtomicUsize::new(0),
        format!("running {calls} calls from {clients} clients"),
    );
    let build = field.build;
    let work = || -> Result<()> {
        let client = service.client()?;
        while let number = next.fetch_add(1, Relaxed)
            && number < calls
        {
            build.check()?;
            build.count(&step, number as u64, calls as u64);
            let code = format!("print(globals().setdefault('mine', {number}))");
            let ran = client.call(
                "POST",
                "/keiki/v1/run",
                &json!({"code": code, "timeout": 3600}),
            )?;
            expect(
                ran.get("stdout").unwrap_or_default(),
                &json!(format!("{number}\n")),
            )?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter(
            (0..clients)
                .map(|_| scope.spawn(|| work().inspect_err(|_| next.store(calls, Relaxed)))),
        );
        threads.into_iter().try_for_each(|it| {
            it.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(Sample::new(
        RATE,
        KEIKI,
        0,
        calls as f64 / (now() - began).as_secs_f64(),
    ))
}

fn many_sandboxes(field: &Field<'_>, service: &Service) -> Result<Sample> {
    let (client, count) = (service.client()?, field.settings.service.sandboxes);
    for index in 0..count {
        field.build.check()?;
        field.build.count(
            &format!("starting {count} sandboxes"),
            index as u64,
            count as u64,
        );
        expect(
            &create(&client, field.settings)?.run_code(&format!("{index}"))?,
            &index.to_string(),
        )?;
    }
    expect(&client.list("/sandboxes")?.len(), &count)?;
    Ok(Sample::new(
        HOLDING,
        KEIKI,
        0,
        host::status_mib(service.process.id(), "VmRSS")?,
    ))
}

fn streams(field: &Field<'_>, service: &Service) -> Result<Sample> {
    const PATH: &str = "/workspace/large";
    let (sandbox, bytes) = (
        create(&service.client()?, field.settings)?,
        field.settings.service.stream_bytes,
    );
    field.build.step("streaming a file in and out");
    sandbox.write(PATH, &mut io::repeat(b'x').take(bytes))?;
    expect(
        &io::copy(&mut sandbox.read(PATH)?, &mut io::sink()).cannot("read a file")?,
        &bytes,
    )?;
    field.build.step("streaming a command's output");
    let command = keiki_client::Command {
        argv: vec!["cat".into(), PATH.into()],
        ..Default::default()
    };
    let (mut running, mut seen) = (sandbox.start(&command)?, 0);
    while let Event::Stdout(more) = running.event()? {
        seen += more.len() as u64;
    }
    expect(&seen, &bytes)?;
    Ok(Sample::new(
        STREAMING,
        KEIKI,
        0,
        host::status_mib(service.process.id(), "VmHWM")?,
    ))
}

/// As E2B's SDKs do.
fn create(client: &Client, settings: &Settings) -> Result<Remote> {
    let request: Value =
        json!({"templateID": settings.template.name(), "timeout": LIFETIME_SECONDS});
    Ok(client.described(&client.call("POST", "/v2/sandboxes", &request)?)?)
}

fn expect<T: PartialEq + std::fmt::Debug>(got: &T, expected: &T) -> Result<()> {
    match got == expected {
        true => Ok(()),
        false => Err(Error::WrongAnswer {
            monitor: KEIKI,
            got: format!("{got:?}"),
            expected: format!("{expected:?}"),
        }),
    }
}

impl Service {
    fn start(settings: &Settings) -> Result<Self> {
        let (home, usual) = (new_directory()?, settings.home.path());
        for name in ["cache", "templates", "warm"] {
            let linked = fs::create_dir_all(usual.join(name)).and_then(|()| {
                std::os::unix::fs::symlink(usual.join(name), home.path().join(name))
            });
            linked.cannot("make a home for the service")?;
        }
        let keiki = |args: &[&str]| {
            let mut command = Command::new(&settings.keiki);
            command
                .args(args)
                .env("KEIKI_HOME", home.path())
                .stdin(Stdio::null());
            command
        };
        let key = keiki(&["key", "create", "default"])
            .output()
            .cannot("make a key")?
            .stdout;
        let mut command = keiki(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--template",
            settings.template.name(),
        ]);
        command.args([
            "--pool",
            &POOL_SIZE.to_string(),
            "--max-sandboxes=1000000",
            "--max-memory=1000T",
            "--max-rate=1000000",
        ]);
        let mut service = Self {
            process: command
                .stderr(Stdio::piped())
                .spawn()
                .cannot("start the service")?,
            url: String::new(),
            key: String::from_utf8_lossy(&key).into(),
            _home: home,
        };
        let log = service
            .process
            .stderr
            .take()
            .into_iter()
            .flat_map(|it| BufReader::new(it).lines());
        let (mut lines, mut last) = (log.map_while(io::Result::ok), String::new());
        while let Some(line) = lines.next() {
            if let Some(url) = line.strip_prefix("keiki: serving at ") {
                service.url = url.into();
                thread::spawn(move || lines.count());
                return Ok(service);
            }
            last = line;
        }
        Err(Error::Peer {
            monitor: "keiki serve",
            problem: format!("did not start: {last}"),
        })
    }

    fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.url, &self.key)?)
    }
}

impl Drop for Service {
    /// SIGTERM would have it save every sandbox.
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
