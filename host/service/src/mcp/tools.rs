//! The tools. Their descriptions and the comments on their fields are what a model reads.

use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keiki_audit::Digest;
use keiki_protocol::{Entry, FileAction, FileJob};
use keiki_sandbox::{CellResult, Job, Reason};
use rmcp::handler::server::common::{schema_for_empty_input, schema_for_type};
use rmcp::model::{CallToolResult, ContentBlock, Tool};
use rmcp::schemars::{self, JsonSchema};
use rustix::fs::FileType;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Refusal, Reply};
use crate::keeper::{Gathered, Handle, Role, explain, take_message};
use crate::telemetry::Parent;

const DEFAULT_SECONDS: u32 = 120;
/// More would fill a model's context.
const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_RESULTS: usize = 32;
const MAX_PATCH_BYTES: usize = 4 << 20;
const MAX_IMAGE_BYTES: usize = 8 << 20;
/// The images that models take, and how their files begin.
const IMAGES: [(&str, &[u8]); 3] = [
    ("image/png", b"\x89PNG"),
    ("image/jpeg", b"\xff\xd8\xff"),
    ("image/gif", b"GIF8"),
];

/// Where the tools work, and as whom.
pub(super) struct Place {
    pub(super) directory: PathBuf,
    pub(super) user: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Code {
    /// A notebook cell. Its last expression is shown.
    code: String,
    /// `python` or `javascript`; by default, the machine's own.
    language: Option<String>,
    /// The seconds after which it is interrupted; 120 by default.
    timeout: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Command {
    /// A line for the shell.
    command: String,
    /// The seconds after which it is killed; 120 by default.
    timeout: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Reading {
    path: String,
    /// The byte to start at.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Writing {
    path: String,
    /// All of its text.
    content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Listing {
    /// By default, the workspace.
    #[serde(default)]
    path: String,
}

pub(super) fn all() -> Vec<Tool> {
    vec![
        Tool::new(
            "run_code",
            "Run code in an interpreter that keeps its variables. Plots come back as images.",
            schema_for_type::<Code>(),
        ),
        Tool::new(
            "run_command",
            "Run a shell command.",
            schema_for_type::<Command>(),
        ),
        Tool::new(
            "read_file",
            "Read up to 64 KiB of a text file, or look at an image.",
            schema_for_type::<Reading>(),
        ),
        Tool::new(
            "write_file",
            "Make or replace a text file, and make its directories.",
            schema_for_type::<Writing>(),
        ),
        Tool::new(
            "list_files",
            "List a directory.",
            schema_for_type::<Listing>(),
        ),
        Tool::new(
            "patch",
            "Get all changes to the workspace as a git patch. The owner's own files change only if that is applied.",
            schema_for_empty_input(),
        ),
    ]
}

pub(super) async fn call(
    handle: &Handle,
    place: &Place,
    name: &str,
    arguments: Value,
) -> Reply<CallToolResult> {
    let on = |action: FileAction, path: &str| FileJob {
        action: action.into(),
        path: place
            .directory
            .join(path)
            .into_os_string()
            .into_encoded_bytes(),
        user: place.user.clone(),
        ..FileJob::default()
    };
    let content = match name {
        "run_code" => {
            let Code {
                code,
                language,
                timeout,
            } = parse(arguments)?;
            let mut job = Job::code(code);
            job.language = language
                .map(|it| it.parse())
                .transpose()
                .map_err(Refusal::bad)?;
            return run(handle, place, job, timeout).await;
        }
        "run_command" => {
            let Command { command, timeout } = parse(arguments)?;
            let shell = r#"exec "$(command -v bash || echo sh)" -c "$0""#;
            return run(
                handle,
                place,
                Job::command(["sh", "-c", shell, &command]),
                timeout,
            )
            .await;
        }
        "read_file" => {
            let Reading { path, offset } = parse(arguments)?;
            read(
                handle,
                FileJob {
                    offset,
                    ..on(FileAction::Read, &path)
                },
            )
            .await?
        }
        "write_file" => {
            let Writing { path, content } = parse(arguments)?;
            let (task, length) = (
                handle.work_on_files(on(FileAction::Write, &path)).await?,
                content.len(),
            );
            handle.give(task.id, Some(content.into())).await?;
            handle.give(task.id, None).await?;
            task.rest().await?;
            vec![ContentBlock::text(format!("wrote {length} bytes"))]
        }
        "list_files" => {
            list(
                handle,
                on(FileAction::List, &parse::<Listing>(arguments)?.path),
            )
            .await?
        }
        "patch" => patch(handle).await?,
        _ => {
            return Err(Refusal::not_found(format_args!(
                "there is no tool {name:?}"
            )));
        }
    };
    Ok(CallToolResult::success(content))
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Reply<T> {
    serde_path_to_error::deserialize(arguments).map_err(Refusal::bad)
}

/// Of a long text, its start and its end.
fn text(text: &str) -> ContentBlock {
    let half = MAX_TEXT_BYTES / 2;
    if text.len() <= MAX_TEXT_BYTES {
        return ContentBlock::text(text);
    }
    let (start, end) = (
        text.split_at(text.floor_char_boundary(half)).0,
        text.split_at(text.floor_char_boundary(text.len() - half)).1,
    );
    ContentBlock::text(format!(
        "{start}\n[keiki: {} bytes are left out]\n{end}",
        text.len() - start.len() - end.len()
    ))
}

async fn run(
    handle: &Handle,
    place: &Place,
    mut job: Job,
    seconds: Option<u32>,
) -> Reply<CallToolResult> {
    job.directory = Some(place.directory.clone());
    job.timeout = Some(Duration::from_secs(
        seconds.unwrap_or(DEFAULT_SECONDS).into(),
    ));
    let feed = handle
        .call(move |it| it.start(&job, Role::Cell, &Parent::default()))
        .await?;
    let Gathered {
        outcome,
        stdout,
        stderr,
        results,
        denied,
        ..
    } = feed.gather().await?;
    let (shown, mut said) = (results.cell_results(), stderr.text() + &explain(&denied));
    if stdout.truncated || stderr.truncated || results.truncated || shown.len() > MAX_RESULTS {
        said += "keiki: there was more output than is shown\n";
    }
    said += &match (&outcome.error, outcome.reason, outcome.status) {
        (.., 0) => String::new(),
        (Some(why), ..) => format!("keiki: {why}"),
        (_, Reason::Timeout, _) => "keiki: it ran out of time".into(),
        (_, Reason::Oom, _) => "keiki: it ran out of memory".into(),
        (.., status) => format!("keiki: it ended with status {status}"),
    };
    let image = |result: &CellResult| {
        let bytes = |it: &(&'static str, _)| Some((it.0, result.bytes(it.0)?));
        let (media_type, bytes) = IMAGES.iter().find_map(bytes)?;
        Some(ContentBlock::image(
            BASE64_STANDARD.encode(bytes),
            media_type,
        ))
    };
    let stream = |it: String| (!it.is_empty()).then(|| text(&it));
    let shown = shown
        .iter()
        .take(MAX_RESULTS)
        .filter_map(|it| image(it).or_else(|| it.text().map(text)));
    let content = stream(stdout.text())
        .into_iter()
        .chain(shown)
        .chain(stream(said))
        .collect();
    Ok(match outcome.status {
        0 => CallToolResult::success(content),
        _ => CallToolResult::error(content),
    })
}

async fn read(handle: &Handle, job: FileJob) -> Reply<Vec<ContentBlock>> {
    let (offset, mut bytes) = (job.offset, Vec::new());
    let mut task = handle.work_on_files(job).await?;
    let image = |bytes: &[u8]| {
        IMAGES
            .iter()
            .find(|it| bytes.starts_with(it.1))
            .map(|it| it.0)
    };
    while bytes.len() <= image(&bytes).map_or(MAX_TEXT_BYTES, |_| MAX_IMAGE_BYTES)
        && let Some(more) = task.next().await?
    {
        bytes.extend(more);
    }
    Ok(match image(&bytes) {
        Some(_) if bytes.len() > MAX_IMAGE_BYTES => {
            return Err(Refusal::bad("the image has over 8 MiB"));
        }
        Some(media_type) => vec![ContentBlock::image(
            BASE64_STANDARD.encode(bytes),
            media_type,
        )],
        None => {
            // The next piece must not begin within a character.
            let is_start = |at: &usize| bytes.get(*at).is_none_or(|it| it & 0xc0 != 0x80);
            let end = (MAX_TEXT_BYTES - 3..=MAX_TEXT_BYTES)
                .rfind(is_start)
                .unwrap_or(MAX_TEXT_BYTES);
            let rest = (bytes.len() > end)
                .then(|| format!("keiki: it goes on at the offset {}", offset + end as u64));
            bytes.truncate(end);
            [String::from_utf8_lossy(&bytes).into()]
                .into_iter()
                .chain(rest)
                .map(ContentBlock::text)
                .collect()
        }
    })
}

async fn list(handle: &Handle, job: FileJob) -> Reply<Vec<ContentBlock>> {
    let output = handle.work_on_files(job).await?.rest().await?;
    let mut rest = &*output;
    let lines = std::iter::from_fn(|| take_message::<Entry>(&mut rest)).map(|it| {
        let name =
            keiki_sandbox::printable(it.path.rsplit(|it| *it == b'/').next().unwrap_or_default());
        match FileType::from_raw_mode(it.mode) {
            FileType::Directory => format!("{name}/\n"),
            _ => format!("{name}\t{} bytes\n", it.size),
        }
    });
    Ok(vec![text(&String::from_iter(lines))])
}

async fn patch(handle: &Handle) -> Reply<Vec<ContentBlock>> {
    let taking = handle.call(|keeper| {
        let mut room = std::io::Cursor::new(vec![0; MAX_PATCH_BYTES].into_boxed_slice());
        let changes = keeper.sandbox.write_patch(&Default::default(), &mut room);
        let (length, mut digest) = (room.position() as usize, Digest::default());
        if length == MAX_PATCH_BYTES {
            return Err(Refusal::bad(
                "the patch has over 4 MiB; remove large files, or have git ignore them",
            ));
        }
        let (changes, bytes) = (changes?, room.get_ref().split_at(length).0);
        digest.update(bytes);
        keeper.trail.note("", "patch", &json!({"digest": digest}));
        let patch = str::from_utf8(bytes)
            .map_err(|_| Refusal::bad("the patch is not UTF-8, and so cannot be given as text"))?;
        let withheld = changes
            .withheld
            .iter()
            .map(|(path, why)| format!("keiki: {path:?} is left out: {why}\n"));
        let withheld = Some(String::from_iter(withheld)).filter(|it| !it.is_empty());
        Ok([ContentBlock::text(patch)]
            .into_iter()
            .chain(withheld.as_deref().map(text))
            .collect())
    });
    taking.await
}
