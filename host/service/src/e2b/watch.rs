//! Changes in a directory, as a stream or for a client that comes back to ask.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use keiki_protocol::{Change, ChangeKind, FileAction, FileJob};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::filesystem::{describe, examine, kind};
use super::rpc::{Answer, Envelopes, KEEPALIVE_TIME};
use crate::error::{Refusal, Reply};
use crate::keeper::{FileTask, take_message};
use crate::lock;
use crate::request::Payload;
use crate::token;
use crate::visit::Visit;

const MAX_WATCHERS: usize = 256;
const MAX_EVENTS_AT_ONCE: usize = 10_000;
/// Over twice the longest path.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

pub(super) type Watchers = Mutex<HashMap<String, Arc<tokio::sync::Mutex<Watcher>>>>;

pub(super) fn routes() -> Router {
    let path = |method| format!("/filesystem.Filesystem/{method}");
    Router::new()
        .route(&path("WatchDir"), post(stream))
        .route(&path("CreateWatcher"), post(create))
        .route(&path("GetWatcherEvents"), post(events))
        .route(&path("RemoveWatcher"), post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct About {
    path: String,
    recursive: bool,
    include_entry: bool,
    watcher_id: String,
}

pub(super) struct Watcher {
    task: FileTask,
    root: PathBuf,
    wants_entries: bool,
    unread: Vec<u8>,
    is_over: bool,
}

impl Watcher {
    /// Returns once every later change will be seen.
    async fn start(visit: &Visit, about: About) -> Reply<Self> {
        if !kind(&examine(visit, &about.path).await?).is_dir() {
            return Err(Refusal::bad(format_args!(
                "{:?} is no directory",
                about.path
            )));
        }
        let job = FileJob {
            depth: if about.recursive { u32::MAX } else { 0 },
            ..visit.file_job(FileAction::Watch, &about.path)?
        };
        let mut watcher = Self {
            task: visit.start(job).await?,
            root: visit.resolve(&about.path)?,
            wants_entries: about.include_entry,
            unread: Vec::new(),
            is_over: false,
        };
        while watcher.take().is_none() && !watcher.is_over {
            watcher.hear().await?;
        }
        Ok(watcher)
    }

    /// Waits for more from the guest. Call it only when there is nothing to [take](Self::take).
    async fn hear(&mut self) -> Reply<()> {
        if self.unread.len() > MAX_MESSAGE_BYTES {
            return Err(Refusal::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "the guest's answer is malformed",
            ));
        }
        match self.task.next().await? {
            Some(bytes) => self.unread.extend(bytes),
            None => self.is_over = true,
        }
        Ok(())
    }

    fn take(&mut self) -> Option<Change> {
        let mut rest = &*self.unread;
        let change = take_message(&mut rest)?;
        self.unread.drain(..self.unread.len() - rest.len());
        Some(change)
    }

    async fn event(&self, visit: &Visit, change: Change) -> Reply<Value> {
        let kind = match change.kind() {
            ChangeKind::Created => "EVENT_TYPE_CREATE",
            ChangeKind::Written => "EVENT_TYPE_WRITE",
            ChangeKind::Removed => "EVENT_TYPE_REMOVE",
            ChangeKind::Moved => "EVENT_TYPE_RENAME",
            ChangeKind::Attributes => "EVENT_TYPE_CHMOD",
            ChangeKind::Ready | ChangeKind::Overflow => {
                return Err(Refusal::too_many(
                    "changes came faster than they were taken, and some are lost",
                ));
            }
        };
        let path = Path::new(std::ffi::OsStr::from_bytes(&change.path));
        let entry = match self.wants_entries {
            true => examine(visit, &path.to_string_lossy()).await.ok(),
            false => None,
        };
        let name = path
            .strip_prefix(&self.root)
            .unwrap_or(path)
            .to_string_lossy();
        Ok(json!({"name": name, "type": kind, "entry": entry.as_ref().map(describe)}))
    }
}

async fn stream(visit: Visit, request: Envelopes) -> Response {
    let answer = request.answer(|asked, out| async move {
        let mut watcher = Watcher::start(&visit, asked).await?;
        out.send(json!({"start": {}})).await;
        loop {
            match watcher.take() {
                Some(change) => {
                    out.send(json!({"filesystem": watcher.event(&visit, change).await?}))
                        .await
                }
                None if watcher.is_over => return Ok(()),
                None => match timeout(KEEPALIVE_TIME, watcher.hear()).await {
                    Ok(heard) => heard?,
                    Err(_) => out.send(json!({"keepalive": {}})).await,
                },
            }
        }
    });
    answer.await
}

async fn create(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let (watcher, id) = (
        Watcher::start(&visit, about).await?,
        token::random::<8>().map_err(Refusal::from)?,
    );
    let mut watchers = lock(&visit.slot.session.watchers);
    if watchers.len() >= MAX_WATCHERS {
        return Err(Refusal::too_many(format_args!(
            "a sandbox has at most {MAX_WATCHERS} watchers"
        ))
        .into());
    }
    watchers.insert(id.clone(), Arc::new(watcher.into()));
    Ok(Json(json!({"watcherId": id})))
}

async fn events(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let watcher = lock(&visit.slot.session.watchers)
        .get(&about.watcher_id)
        .cloned();
    let (watcher, mut events) = (watcher.ok_or_else(unknown)?, Vec::new());
    let mut watcher = watcher.lock().await;
    // This job waits behind the watch's own process, so what has just happened is reported first.
    let _ = examine(&visit, "/").await;
    while events.len() < MAX_EVENTS_AT_ONCE {
        match watcher.take() {
            Some(change) => events.push(watcher.event(&visit, change).await?),
            None if watcher.is_over || watcher.task.feed.is_waiting() => break,
            None if watcher.hear().await.is_ok() => {}
            None => {
                lock(&visit.slot.session.watchers).remove(&about.watcher_id);
                return Err(
                    Refusal::not_found("the watch has ended, as one does with a pause").into(),
                );
            }
        }
    }
    Ok(Json(json!({ "events": events })))
}

async fn remove(visit: Visit, Payload(about): Payload<About>) -> Answer {
    lock(&visit.slot.session.watchers)
        .remove(&about.watcher_id)
        .ok_or_else(unknown)?;
    Ok(Json(json!({})))
}

fn unknown() -> Refusal {
    Refusal::not_found("there is no such watcher")
}
