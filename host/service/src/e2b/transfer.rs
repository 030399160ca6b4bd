//! Files in and out, in bounded memory.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Body;
use axum::http::{HeaderMap, HeaderValue, header as names};
use axum::response::Response;
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use keiki_protocol::{Attribute, Entry, FileAction, FileJob};
use serde_json::{Value, json};

use super::filesystem::{METADATA_PREFIX, describe, metadata};
use crate::error::{Refusal, Reply};
use crate::keeper::{FileTask, only_message};
use crate::request::{Chunks, Query, check_size, header};
use crate::streaming::{download as as_download, streamed};
use crate::visit::Visit;

/// What is inflated at a time, and so at most a thousand times as much is held.
const GZIP_STEP_BYTES: usize = 4096;
/// Of a part's head, with what the parser has read beyond it.
const MAX_HEAD_BYTES: usize = 4 << 20;
const MAX_FILES: usize = 10_000;

pub(super) fn routes() -> Router {
    Router::new().route("/files", get(download).post(upload))
}

async fn download(visit: Visit, query: Query) -> Reply<Response> {
    let mut task = visit
        .start(visit.file_job(FileAction::Read, path_in(&query)?)?)
        .await?;
    // Until the first bytes are here, a failure can still have a status.
    let mut next = task.next().await?;
    let response = streamed("application/octet-stream", |out| async move {
        while let Some(bytes) = next {
            out.send(bytes).await;
            next = task.next().await?;
        }
        Ok(())
    });
    Ok(as_download(response))
}

async fn upload(
    visit: Visit,
    query: Query,
    headers: HeaderMap,
    body: Body,
) -> Reply<Json<Vec<Value>>> {
    let (mut chunks, mut written) = (Chunks::new(body), Vec::new());
    let Some(boundary) =
        header(&headers, "content-type").and_then(|it| multer::parse_boundary(it).ok())
    else {
        let mut file = Upload::begin(&visit, path_in(&query)?, &headers).await?;
        match header(&headers, "content-encoding") {
            None | Some("identity") => {
                while let Some(chunk) = chunks.next().await?
                    && file.write(chunk).await?
                {}
            }
            Some("gzip") => inflate(&mut chunks, &mut file).await?,
            Some(other) => {
                return Err(Refusal::unserved(format_args!(
                    "the Content-Encoding {other:?}"
                )));
            }
        }
        return Ok(Json(vec![file.finish().await?]));
    };

    // The parser would hold a part's head of any length.
    let held = Arc::new(AtomicUsize::new(0));
    let source =
        futures_util::stream::try_unfold((chunks, held.clone()), |(mut chunks, held)| async {
            let chunk = chunks.next().await.and_then(|it| {
                check_size(
                    held.fetch_add(it.as_ref().map_or(0, Bytes::len), Relaxed),
                    MAX_HEAD_BYTES,
                )
                .map(|()| it)
            });
            Ok::<_, String>(
                chunk
                    .map_err(|it| it.message)?
                    .map(|it| (it, (chunks, held))),
            )
        });
    let mut form = multer::Multipart::new(source, boundary);
    while let Some(mut field) = form.next_field().await.map_err(Refusal::bad)? {
        if written.len() == MAX_FILES {
            return Err(Refusal::bad(format_args!(
                "a request has at most {MAX_FILES} files"
            )));
        }
        // A signature is for the query's path alone.
        let path = query
            .get("path")
            .or(field.file_name())
            .ok_or_else(|| Refusal::bad("path: it is missing"))?;
        let mut file = Upload::begin(&visit, path, &headers).await?;
        while let Some(chunk) = field.chunk().await.map_err(Refusal::bad)?
            && file.write(chunk).await?
        {
            held.store(0, Relaxed);
        }
        written.push(file.finish().await?);
    }
    Ok(Json(written))
}

async fn inflate(chunks: &mut Chunks, file: &mut Upload<'_>) -> Reply<()> {
    let wrong = |why| Refusal::bad(format_args!("the body is not gzip: {why}"));
    let mut decoder = MultiGzDecoder::new(Vec::new());
    while let Some(chunk) = chunks.next().await? {
        for step in chunk.chunks(GZIP_STEP_BYTES) {
            decoder.write_all(step).map_err(wrong)?;
            if !file.write(std::mem::take(decoder.get_mut()).into()).await? {
                return Ok(());
            }
        }
    }
    file.write(decoder.finish().map_err(wrong)?.into())
        .await
        .map(drop)
}

struct Upload<'a> {
    visit: &'a Visit,
    task: FileTask,
}

impl<'a> Upload<'a> {
    async fn begin(visit: &'a Visit, path: &str, headers: &HeaderMap) -> Reply<Self> {
        let attribute = |(name, value): (&names::HeaderName, &HeaderValue)| {
            let name = format!(
                "{METADATA_PREFIX}{}",
                name.as_str().strip_prefix("x-metadata-")?
            );
            Some(Attribute {
                name,
                value: value.as_bytes().into(),
            })
        };
        let job = FileJob {
            attribute_prefix: METADATA_PREFIX.into(),
            attributes: headers.iter().filter_map(attribute).collect(),
            ..visit.file_job(FileAction::Write, path)?
        };
        Ok(Self {
            visit,
            task: visit.start(job).await?,
        })
    }

    /// Returns false if the guest has given up, for a reason that [`finish`](Self::finish) gives.
    async fn write(&mut self, bytes: Bytes) -> Reply<bool> {
        self.visit.handle.give(self.task.id, Some(bytes)).await
    }

    async fn finish(self) -> Reply<Value> {
        self.visit.handle.give(self.task.id, None).await?;
        let entry: Entry = only_message(&self.task.rest().await?)?;
        let whole = describe(&entry);
        Ok(
            json!({"name": whole.get("name"), "path": whole.get("path"), "type": "file", "metadata": metadata(&entry)}),
        )
    }
}

fn path_in(query: &Query) -> Reply<&str> {
    query
        .get("path")
        .ok_or_else(|| Refusal::bad("path: it is missing"))
}
