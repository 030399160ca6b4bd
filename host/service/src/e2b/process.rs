//! Commands and terminals.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keiki_sandbox::{JobId, Outcome, Program, Reason, Stream, Terminal};
use rustix::process::Signal;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::rpc::{self, Answer, Envelopes, KEEPALIVE_TIME, Messages};
use crate::error::{Refusal, Reply};
use crate::keeper::{Feed, Keeper, Piece, Process, ProcessConfig, Role, explain};
use crate::request::{MAX_BODY_BYTES, Payload, header};
use crate::visit::Visit;

/// What is kept of a command for as long as it runs.
const MAX_CONFIG_BYTES: usize = 512 << 10;
/// How long a kill waits for the process to be gone.
const DYING_TIME: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Router {
    let path = |method| format!("/process.Process/{method}");
    Router::new()
        .route(&path("Start"), post(start))
        .route(&path("Connect"), post(connect))
        .route(&path("List"), post(list))
        .route(&path("Update"), post(update))
        .route(&path("SendInput"), post(send_input))
        .route(&path("StreamInput"), post(stream_input))
        .route(&path("CloseStdin"), post(close_input))
        .route(&path("SendSignal"), post(send_signal))
}

#[derive(Deserialize)]
struct Start {
    process: ProcessConfig,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for Terminal {
    fn from(Pty { size }: Pty) -> Self {
        Self {
            rows: size.rows,
            columns: size.cols,
        }
    }
}

/// Every other request: a process, and what its method needs.
#[derive(Deserialize)]
struct About {
    process: Selector,
    pty: Option<Pty>,
    input: Option<Input>,
    signal: Option<SignalName>,
}

#[derive(Clone, Copy, Deserialize)]
enum SignalName {
    #[serde(rename = "SIGNAL_SIGKILL")]
    Kill,
    #[serde(rename = "SIGNAL_SIGTERM")]
    Term,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl Selector {
    fn find(&self, keeper: &Keeper) -> Reply<(JobId, Process)> {
        let found = keeper.processes().find(|(_, it)| match self {
            Self::Pid(pid) => it.pid == *pid,
            Self::Tag(tag) => it.tag.as_ref() == Some(tag),
        });
        (found.map(|(id, it)| (id, it.clone())))
            .ok_or_else(|| Refusal::not_found(format_args!("no process is running with {self:?}")))
    }

    async fn input(self, visit: &Visit) -> Reply<JobId> {
        match visit.handle.call(move |it| self.find(it)).await? {
            (id, process) if process.has_input => Ok(id),
            _ => Err(Refusal::bad("the process was started without stdin")),
        }
    }
}

async fn start(visit: Visit, headers: HeaderMap, request: Envelopes) -> Response {
    let answer = request.answer(|asked, out| async move {
        let Start {
            process: config,
            pty,
            tag,
            stdin,
        } = asked;
        if json!((&config, &tag)).to_string().len() > MAX_CONFIG_BYTES {
            return Err(Refusal::bad(format_args!(
                "process: it has over {} KiB",
                MAX_CONFIG_BYTES >> 10
            )));
        }
        let argv = [&config.cmd]
            .into_iter()
            .chain(&config.args)
            .map(Into::into);
        let mut job = visit.job(
            Program::Command(argv.collect()),
            &config.envs,
            config.cwd.as_deref(),
        )?;
        (job.stdin, job.terminal, job.announce) =
            (stdin.unwrap_or(true), pty.map(Into::into), true);
        // The call's deadline is the command's too.
        job.timeout = header(&headers, "connect-timeout-ms")
            .and_then(|it| it.parse().ok())
            .map(Duration::from_millis);
        let (has_terminal, has_input) = (pty.is_some(), job.stdin || pty.is_some());
        let role = Role::Process(Process {
            pid: 0,
            config,
            tag,
            has_terminal,
            has_input,
        });
        let feed = visit.run(job, role).await?;
        relay(feed, has_terminal, &out).await
    });
    answer.await
}

async fn connect(visit: Visit, request: Envelopes) -> Response {
    let answer = request.answer(|About { process, .. }, out| async move {
        let joining = visit.handle.call(move |keeper| {
            let (id, process) = process.find(keeper)?;
            Ok((process, keeper.follow(id)?))
        });
        let (process, feed) = joining.await?;
        out.send(json!({"event": {"start": {"pid": process.pid}}}))
            .await;
        relay(feed, process.has_terminal, &out).await
    });
    answer.await
}

async fn relay(mut feed: Feed, has_terminal: bool, out: &Messages) -> Reply<()> {
    loop {
        let event = match timeout(KEEPALIVE_TIME, feed.next())
            .await
            .ok()
            .transpose()?
        {
            None => json!({"keepalive": {}}),
            Some(Piece::Started(pid)) => json!({"start": {"pid": pid}}),
            Some(Piece::Output(stream, bytes)) => {
                let name = match stream {
                    _ if has_terminal => "pty",
                    Stream::Stdout => "stdout",
                    _ => "stderr",
                };
                json!({"data": {name: BASE64_STANDARD.encode(bytes)}})
            }
            Some(Piece::Denied(denied)) => {
                let (name, end) = if has_terminal {
                    ("pty", "\r\n")
                } else {
                    ("stderr", "\n")
                };
                json!({"data": {name: BASE64_STANDARD.encode(explain(&denied).replace('\n', end))}})
            }
            Some(Piece::End(outcome)) => {
                out.send(json!({"event": {"end": end(outcome)?}})).await;
                return Ok(());
            }
        };
        out.send(json!({ "event": event })).await;
    }
}

fn end(outcome: Outcome) -> Reply<Value> {
    let (code, status) = match (outcome.error, outcome.reason, i32::from(outcome.status)) {
        (Some(why), ..) => return Err(Refusal::bad(why)),
        (_, Reason::Timeout, _) => {
            return Err(Refusal::new(
                StatusCode::GATEWAY_TIMEOUT,
                "the command ran out of time",
            ));
        }
        (_, Reason::Exited, code) => (code, format!("exit status {code}")),
        (_, Reason::Oom, _) => (-1, "out of memory".into()),
        (.., status) => (-1, format!("signal {}", status - 128)),
    };
    Ok(
        json!({"exitCode": code, "exited": code >= 0, "error": (code != 0).then_some(&status), "status": status}),
    )
}

async fn list(visit: Visit) -> Answer {
    let describe =
        |(_, it): (_, &Process)| json!({"config": it.config, "pid": it.pid, "tag": it.tag});
    let processes = visit
        .handle
        .call(move |it| Ok(Value::from_iter(it.processes().map(describe))));
    Ok(Json(json!({"processes": processes.await?})))
}

async fn update(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let resizing = visit.handle.call(move |keeper| {
        let (id, _) = about.process.find(keeper)?;
        about
            .pty
            .inspect(|pty| keeper.sandbox.resize(id, (*pty).into()));
        Ok(Json(json!({})))
    });
    Ok(resizing.await?)
}

async fn give(
    visit: &Visit,
    id: JobId,
    (Input::Stdin(text) | Input::Pty(text)): Input,
) -> Reply<()> {
    let bytes = BASE64_STANDARD
        .decode(text)
        .map_err(|why| Refusal::bad(format_args!("input: {why}")))?;
    match visit.handle.give(id, Some(bytes.into())).await? {
        true => Ok(()),
        false => Err(Refusal::not_found("the process has ended")),
    }
}

async fn send_input(visit: Visit, Payload(about): Payload<About, MAX_BODY_BYTES>) -> Answer {
    let input = about
        .input
        .ok_or_else(|| Refusal::bad("missing field `input`"))?;
    give(&visit, about.process.input(&visit).await?, input).await?;
    Ok(Json(json!({})))
}

async fn stream_input(visit: Visit, mut request: Envelopes) -> Response {
    let done = async {
        let InputEvent::Start { process } = request.first().await? else {
            return Err(Refusal::bad("the first message must be `start`"));
        };
        let id = process.input(&visit).await?;
        while let Some(event) = request.next().await? {
            if let InputEvent::Data { input } = event {
                give(&visit, id, input).await?;
            }
        }
        Ok(())
    };
    let done = done.await;
    rpc::stream(|out| async move {
        done?;
        out.send(json!({})).await;
        Ok(())
    })
}

async fn close_input(visit: Visit, Payload(about): Payload<About>) -> Answer {
    visit
        .handle
        .give(about.process.input(&visit).await?, None)
        .await?;
    Ok(Json(json!({})))
}

async fn send_signal(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let signal = about
        .signal
        .ok_or_else(|| Refusal::bad("missing field `signal`"))?;
    let signal = match signal {
        SignalName::Kill => Signal::KILL,
        SignalName::Term => Signal::TERM,
    };
    let signalling = visit.handle.call(move |keeper| {
        let (id, _) = about.process.find(keeper)?;
        keeper.sandbox.signal(id, signal.as_raw())?;
        Ok(keeper.follow(id).ok())
    });
    if let Some(mut feed) = signalling.await?.filter(|_| signal == Signal::KILL) {
        let _ = timeout(DYING_TIME, async { while feed.next().await.is_ok() {} }).await;
    }
    Ok(Json(json!({})))
}
