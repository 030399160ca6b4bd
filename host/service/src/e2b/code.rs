//! The code interpreter: cells, their results as lines of JSON, and contexts.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use keiki_sandbox::{
    CellResult, Context, Language, Outcome, Program, Reason, ResultReader, Stream,
};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::timeout;

use crate::error::{Refusal, Reply};
use crate::keeper::{CodeContext, Feed, Keeper, Piece, Role, explain};
use crate::request::{MAX_BODY_BYTES, Payload};
use crate::streaming::{Outlet, streamed};
use crate::token;
use crate::visit::Visit;

const MAX_CONTEXTS: usize = 128;
/// How long an unfinished line waits for its end, and how long it may grow meanwhile.
const LINE_TIME: Duration = Duration::from_millis(100);
const MAX_LINE_BYTES: usize = 64 << 10;
/// The media types that have fields of their own.
const FIELDS: [(&str, &str); 10] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("text/latex", "latex"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("application/json", "json"),
    ("application/javascript", "javascript"),
];

pub(super) fn routes() -> Router {
    Router::new()
        .route("/execute", post(execute))
        .route("/contexts", get(list).post(create))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
        .route("/health", get(StatusCode::NO_CONTENT))
}

#[derive(Deserialize)]
struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

fn language(name: Option<&str>) -> Reply<Language> {
    let name = name.unwrap_or("python");
    name.parse()
        .map_err(|_| Refusal::unserved(format_args!("the language {name:?}")))
}

/// Each language has a context whose id is the language's name, and which needs no making.
fn context<'a>(
    keeper: &'a mut Keeper,
    id: &str,
    directory: &str,
) -> Reply<(Context, &'a mut CodeContext)> {
    let default = id
        .parse::<Language>()
        .ok()
        .filter(|it| it.to_string() == id);
    if let Some(language) = default {
        let cwd = directory.into();
        keeper.contexts.entry(id.into()).or_insert(CodeContext {
            language,
            cwd,
            count: 0,
        });
    }
    let known = (keeper.contexts.get_mut(id))
        .ok_or_else(|| Refusal::not_found(format_args!("the context {id:?} was not found")))?;
    let name = if default.is_some() { "" } else { id };
    Ok((Context::new(known.language, name), known))
}

async fn execute(
    visit: Visit,
    Payload(asked): Payload<Execution, MAX_BODY_BYTES>,
) -> Reply<Response> {
    let (env, directory) = (asked.env_vars.unwrap_or_default(), visit.directory.clone());
    let (feed, count) = if asked.language.as_deref() == Some("bash") {
        let job = visit.job(
            Program::Command(["bash", "-l", "-c", &asked.code].map(Into::into).into()),
            &env,
            None,
        )?;
        (visit.run(job, Role::Cell).await?, None)
    } else {
        let id = asked.context_id.map_or_else(
            || language(asked.language.as_deref()).map(|it| it.to_string()),
            Ok,
        )?;
        let mut job = visit.job(Program::Code(asked.code), &env, None)?;
        let parent = visit.parent.clone();
        let starting = visit.handle.call(move |keeper| {
            let (Context { language, name, .. }, known) = context(keeper, &id, &directory)?;
            known.count += 1;
            (job.language, job.context, job.directory) =
                (Some(language), Some(name), Some(known.cwd.clone().into()));
            let count = Some(known.count);
            Ok((keeper.start(&job, Role::Cell, &parent)?, count))
        });
        starting.await?
    };
    let run = [("keiki-run-id", feed.run.clone())];
    Ok((
        run,
        streamed("application/x-ndjson", |out| relay(feed, count, out)),
    )
        .into_response())
}

async fn relay(mut feed: Feed, count: Option<u64>, out: Outlet) -> Reply<()> {
    let (mut reader, mut has_raised, mut text) = (ResultReader::default(), false, Text::default());
    let mut lines = Vec::from_iter(
        count.map(|it| json!({"type": "number_of_executions", "execution_count": it})),
    );
    loop {
        let piece = match text.bytes.is_empty() {
            true => Some(feed.next().await?),
            false => timeout(LINE_TIME, feed.next()).await.ok().transpose()?,
        };
        let is_over = matches!(piece, Some(Piece::End(_)));
        match piece {
            None | Some(Piece::Started(_)) => lines.extend(text.take(false)),
            Some(Piece::Output(Stream::Results, bytes)) => {
                lines.extend(text.take(true));
                for result in reader.push(&bytes) {
                    has_raised |= matches!(result, CellResult::Error { .. });
                    lines.extend(describe(result));
                }
            }
            Some(Piece::Output(stream, bytes)) => {
                if text.is_stderr != (stream == Stream::Stderr) {
                    lines.extend(text.take(true));
                    text.is_stderr = !text.is_stderr;
                }
                text.bytes.extend(bytes);
                if text.bytes.ends_with(b"\n") || text.bytes.len() > MAX_LINE_BYTES {
                    lines.extend(text.take(false));
                }
            }
            Some(Piece::Denied(denied)) => {
                lines.extend(text.take(true));
                (text.is_stderr, text.bytes) = (true, explain(&denied).into());
            }
            Some(Piece::End(outcome)) => {
                lines.extend(text.take(true));
                lines.extend(failure(&outcome).filter(|_| !has_raised));
                lines.push(json!({"type": "end_of_execution"}));
            }
        }
        if !lines.is_empty() {
            out.send(String::from_iter(
                lines.drain(..).map(|it| format!("{it}\n")),
            ))
            .await;
        }
        if is_over {
            return Ok(());
        }
    }
}

/// What a cell has printed, and the client has yet to get.
#[derive(Default)]
struct Text {
    is_stderr: bool,
    bytes: Vec<u8>,
}

impl Text {
    /// Unless it is to take `all`, it leaves a character that is cut off.
    fn take(&mut self, all: bool) -> Option<Value> {
        let last = self.bytes.utf8_chunks().last().filter(|_| !all);
        let rest = self
            .bytes
            .split_off(self.bytes.len() - last.map_or(0, |it| it.invalid().len()));
        let bytes = Some(std::mem::replace(&mut self.bytes, rest)).filter(|it| !it.is_empty())?;
        Some(json!({
            "type": if self.is_stderr { "stderr" } else { "stdout" },
            "text": String::from_utf8_lossy(&bytes),
            "timestamp": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        }))
    }
}

fn describe(result: CellResult) -> Option<Value> {
    let (data, is_main) = match result {
        CellResult::Value { data, .. } => (data, true),
        CellResult::Display { data, .. } => (data, false),
        error @ CellResult::Error { .. } => return Some(json!(error)),
        _ => return None,
    };
    let (mut fields, mut extra) = (Map::new(), Map::new());
    for (media_type, text) in data {
        match FIELDS.iter().find(|it| it.0 == media_type) {
            Some((_, "json")) => fields.insert("json".into(), parse_small(text)),
            Some((_, name)) => fields.insert((*name).into(), text.into()),
            None => extra.insert(media_type, text.into()),
        };
    }
    fields.extend(
        [
            ("type", json!("result")),
            ("is_main_result", is_main.into()),
            ("extra", extra.into()),
        ]
        .map(|(name, it)| (name.into(), it)),
    );
    Some(fields.into())
}

/// A tree of a guest's choosing takes many times its text, so a large one stays text.
fn parse_small(text: String) -> Value {
    const MAX_BYTES: usize = 1 << 20;
    let parsed = (text.len() <= MAX_BYTES).then(|| serde_json::from_str(&text).ok());
    parsed.flatten().unwrap_or(text.into())
}

/// For a cell that has failed without an exception.
fn failure(outcome: &Outcome) -> Option<Value> {
    let (name, value) = match (&outcome.error, outcome.reason, outcome.status) {
        (.., 0) => return None,
        (Some(why), ..) => ("StartError", why.clone()),
        (_, Reason::Oom, _) => (
            "MemoryError",
            "the interpreter ran out of memory, and has lost its variables".into(),
        ),
        (.., status) if outcome.interpreter_ended => (
            "InterpreterDied",
            format!("it ended with status {status}, and has lost its variables"),
        ),
        (.., status) => ("SystemExit", status.to_string()),
    };
    Some(json!({"type": "error", "name": name, "value": value, "traceback": ""}))
}

fn show(id: &str, it: &CodeContext) -> Value {
    json!({"id": id, "language": it.language, "cwd": it.cwd})
}

async fn create(visit: Visit, Payload(asked): Payload<NewContext>) -> Reply<Json<Value>> {
    let cwd = visit
        .resolve(asked.cwd.as_deref().unwrap_or(&visit.directory))?
        .to_string_lossy()
        .into();
    let (id, language) = (token::random::<12>()?, language(asked.language.as_deref())?);
    let adding = visit
        .handle
        .call(move |keeper| match keeper.contexts.len() {
            ..MAX_CONTEXTS => Ok(show(
                &id,
                keeper.contexts.entry(id.clone()).or_insert(CodeContext {
                    language,
                    cwd,
                    count: 0,
                }),
            )),
            _ => Err(Refusal::too_many(format_args!(
                "a sandbox has at most {MAX_CONTEXTS} contexts"
            ))),
        });
    adding.await.map(Json)
}

async fn list(visit: Visit) -> Reply<Json<Value>> {
    let directory = visit.directory.clone();
    let listing = visit.handle.call(move |keeper| {
        context(keeper, "python", &directory)?;
        Ok(keeper
            .contexts
            .iter()
            .map(|(id, it)| show(id, it))
            .collect())
    });
    listing.await.map(Json)
}

async fn restart(visit: Visit, Path(id): Path<String>) -> Reply<()> {
    end(visit, id, false).await
}

async fn remove(visit: Visit, Path(id): Path<String>) -> Reply<()> {
    end(visit, id, true).await
}

async fn end(visit: Visit, id: String, is_for_good: bool) -> Reply<()> {
    let directory = visit.directory.clone();
    let ending = visit.handle.call(move |keeper| {
        let (context, known) = context(keeper, &id, &directory)?;
        known.count = 0;
        keeper.contexts.retain(|it, _| !is_for_good || *it != id);
        Ok(keeper.sandbox.end_context(&context)?)
    });
    ending.await
}
