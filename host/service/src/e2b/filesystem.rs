//! Describing, listing, making, moving and removing files.

use std::path::Path;

use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use keiki_protocol::{Entry, FileAction, FileJob};
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use time::OffsetDateTime;

use super::listing::timestamp;
use super::rpc::Answer;
use crate::error::{Refusal, Reply};
use crate::keeper::{only_message, take_message};
use crate::request::Payload;
use crate::visit::Visit;

/// A file's metadata is its extended attributes that begin so.
pub(super) const METADATA_PREFIX: &str = "user.e2b.";

pub(super) fn routes() -> Router {
    let path = |method| format!("/filesystem.Filesystem/{method}");
    Router::new()
        .route(&path("Stat"), post(stat))
        .route(&path("ListDir"), post(list))
        .route(&path("MakeDir"), post(make_directory))
        .route(&path("Move"), post(rename))
        .route(&path("Remove"), post(remove))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct About {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

pub(super) async fn examine(visit: &Visit, path: &str) -> Reply<Entry> {
    only_message(
        &visit
            .output_of(visit.file_job(FileAction::Stat, path)?)
            .await?,
    )
}

/// That of what a link leads to.
pub(super) fn kind(entry: &Entry) -> FileType {
    FileType::from_raw_mode(if entry.resolved.is_empty() {
        entry.mode
    } else {
        entry.resolved_mode
    })
}

pub(super) fn metadata(entry: &Entry) -> Map<String, Value> {
    let own = (entry.attributes.iter())
        .filter_map(|it| Some((it.name.strip_prefix(METADATA_PREFIX)?, &it.value)));
    own.map(|(name, value)| (name.into(), String::from_utf8_lossy(value).into()))
        .collect()
}

pub(super) fn describe(entry: &Entry) -> Value {
    let (path, is_link) = (
        String::from_utf8_lossy(&entry.path),
        FileType::from_raw_mode(entry.mode).is_symlink(),
    );
    let (letter, kind) = match kind(entry) {
        FileType::Directory => ('d', "FILE_TYPE_DIRECTORY"),
        FileType::Symlink => ('L', "FILE_TYPE_SYMLINK"),
        _ => ('-', "FILE_TYPE_FILE"),
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(it, bit)| if entry.mode >> bit & 1 == 1 { it } else { '-' });
    let target = if entry.resolved.is_empty() {
        &entry.target
    } else {
        &entry.resolved
    };
    let modified = OffsetDateTime::from_unix_timestamp_nanos(entry.modified_nanos.into());
    json!({
        "name": Path::new(&*path).file_name().map_or(path.clone(), |it| it.to_string_lossy()),
        "type": kind,
        "path": path,
        "size": entry.size.min(i64::MAX as u64).to_string(),
        "mode": entry.mode & 0o777,
        "permissions": String::from_iter([if is_link { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": modified.ok().map(timestamp),
        "isSymlink": is_link,
        "symlinkTarget": is_link.then(|| String::from_utf8_lossy(target)),
        "metadata": metadata(entry),
    })
}

async fn stat(visit: Visit, Payload(about): Payload<About>) -> Answer {
    Ok(Json(
        json!({"entry": describe(&examine(&visit, &about.path).await?)}),
    ))
}

async fn list(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let job = FileJob {
        depth: about.depth.saturating_sub(1),
        ..visit.file_job(FileAction::List, &about.path)?
    };
    let (output, mut text) = (visit.output_of(job).await?, Vec::new());
    let mut rest = &*output;
    const MAX_ENTRIES: usize = 50_000;
    while let Some(entry) = take_message(&mut rest) {
        if text.len() == MAX_ENTRIES {
            return Err(Refusal::bad(format_args!(
                "a listing has at most {MAX_ENTRIES} entries; ask for less depth"
            ))
            .into());
        }
        text.push(describe(&entry));
    }
    Ok(Json(Value::Object(Map::from_iter([(
        "entries".into(),
        Value::Array(text),
    )]))))
}

async fn make_directory(visit: Visit, Payload(About { path, .. }): Payload<About>) -> Answer {
    match examine(&visit, &path).await.map(|it| kind(&it)) {
        Ok(FileType::Directory) => {
            return Err(Refusal::new(
                StatusCode::CONFLICT,
                format_args!("{path:?} exists already"),
            )
            .into());
        }
        Ok(_) => {
            return Err(Refusal::bad(format_args!("{path:?} exists, and is no directory")).into());
        }
        Err(_) => {}
    }
    let made = visit
        .output_of(visit.file_job(FileAction::MakeDirectory, &path)?)
        .await?;
    Ok(Json(json!({"entry": describe(&only_message(&made)?)})))
}

async fn rename(visit: Visit, Payload(about): Payload<About>) -> Answer {
    let job = FileJob {
        to: visit
            .resolve(&about.destination)?
            .into_os_string()
            .into_encoded_bytes(),
        ..visit.file_job(FileAction::Move, named(&about.path)?)?
    };
    Ok(Json(
        json!({"entry": describe(&only_message(&visit.output_of(job).await?)?)}),
    ))
}

async fn remove(visit: Visit, Payload(about): Payload<About>) -> Answer {
    match visit
        .output_of(visit.file_job(FileAction::Remove, named(&about.path)?)?)
        .await
    {
        Err(refusal) if refusal.status != StatusCode::NOT_FOUND => Err(refusal.into()),
        _ => Ok(Json(json!({}))),
    }
}

/// An empty path is the user's home, which a missing field must not lose.
fn named(path: &str) -> Reply<&str> {
    Some(path)
        .filter(|it| !it.is_empty())
        .ok_or_else(|| Refusal::bad("path: it is empty"))
}
