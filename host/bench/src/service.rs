//! `keiki serve` from a client's side: its first result, many clients, and its own memory.

use std::io::{self, Read};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use keiki_client::{Client, Event, Remote};
use keiki_sandbox::{Options, Program};
use serde_json::json;

use crate::contenders::service::{Server, Service, create};
use crate::contenders::{Field, KEIKI};
use crate::error::Context;
use crate::latency::{self, POOL_SIZE, SETTLE_TIME};
use crate::sample::{Mark, Measure, Sample, now};
use crate::{Error, Result, host};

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

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let mut samples = first_cells(field, &Service::start(field.settings)?.server)?;
    samples.extend(latency::claims(field, IN_PROCESS, &Options::default())?);
    // What one measure leaves in the service's heap must not count in the next.
    for part in [many_clients, many_sandboxes, streams] {
        samples.push(part(field, &Service::start(field.settings)?.server)?);
    }
    Ok(samples)
}

fn first_cells(field: &Field<'_>, service: &Server) -> Result<Vec<Sample>> {
    let client = service.client()?;
    field.rounds(FIRST, field.settings.runs, |index| {
        let (began, marks) = first_cell(field, &client, &client)?;
        Ok(vec![Sample::timed(FIRST, KEIKI, index, began, &marks)])
    })
}

/// Waits for the pool of `node` to be full. Then it times a sandbox of the `client`'s.
pub(crate) fn first_cell(
    field: &Field<'_>,
    node: &Client,
    client: &Client,
) -> Result<(Duration, [Mark; 2])> {
    while !node.metrics()?.ends_with(&format!("\"}} {POOL_SIZE}\n")) {
        field.build.check()?;
        thread::sleep(SETTLE_TIME);
    }
    thread::sleep(SETTLE_TIME);
    let began = now();
    let sandbox = create(client, field.settings)?;
    let marks = [("start", now()), cell(field, &sandbox)?];
    sandbox.kill()?;
    Ok((began, marks))
}

/// Runs the workload, and checks its answer after noting the time.
pub(crate) fn cell(field: &Field<'_>, sandbox: &Remote) -> Result<Mark> {
    let workload = field.settings.workload();
    let Program::Code(code) = &workload.job.program else {
        return Err(
            keiki_sandbox::Error::Invalid("this suite runs code, and no command".into()).into(),
        );
    };
    let (answer, mark) = (sandbox.run_code(code)?, ("guest", now()));
    workload.check_text(KEIKI, 0, &answer, &[]).map(|()| mark)
}

/// Each run has a number, which must come back as its own and in a sandbox that no other has had.
fn many_clients(field: &Field<'_>, service: &Server) -> Result<Sample> {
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

fn many_sandboxes(field: &Field<'_>, service: &Server) -> Result<Sample> {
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
    expect(&client.list("/sandboxes")?.items.len(), &count)?;
    Ok(Sample::new(
        HOLDING,
        KEIKI,
        0,
        host::status_mib(service.process.id(), "VmRSS")?,
    ))
}

fn streams(field: &Field<'_>, service: &Server) -> Result<Sample> {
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
