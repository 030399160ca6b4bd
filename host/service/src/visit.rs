//! A request that has been let into a live sandbox: as whom it acts, and its jobs on files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keiki_protocol::{FileAction, FileJob};
use keiki_sandbox::{Job, Program};

use crate::depot::home_of;
use crate::error::{Refusal, Reply};
use crate::fleet::Slot;
use crate::keeper::{Feed, FileTask, Handle, Role};
use crate::request::{Query, header};
use crate::telemetry::Parent;

const MAX_PATH_BYTES: usize = 4095;

#[derive(Clone)]
pub(crate) struct Visit {
    pub(crate) slot: Arc<Slot>,
    pub(crate) handle: Handle,
    user: String,
    home: String,
    /// Where its jobs start.
    pub(crate) directory: String,
    /// Whether relative paths start there too, and not in the user's home.
    is_in_workspace: bool,
    pub(crate) parent: Parent,
}

impl<S: Sync> FromRequestParts<S> for Visit {
    type Rejection = Refusal;

    /// A request names its user in its query, or as the name of Basic auth.
    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        let mut visit = parts
            .extensions
            .remove::<Self>()
            .ok_or_else(Refusal::gone)?;
        visit.parent = Parent::of(&parts.headers);
        let by_header = || {
            let login = BASE64_STANDARD
                .decode(header(&parts.headers, "authorization")?.strip_prefix("Basic ")?)
                .ok()?;
            Some(str::from_utf8(&login).ok()?.split(':').next()?.to_owned())
        };
        // A signature covers only the query's user.
        let named = match parts.uri.path() {
            "/files" => Query::parse(parts.uri.query().unwrap_or_default())
                .get("username")
                .map(str::to_owned),
            _ => by_header(),
        };
        if let Some(user) = named.filter(|it| *it != visit.user) {
            let passwd = visit
                .output_of(visit.file_job(FileAction::Read, "/etc/passwd")?)
                .await
                .unwrap_or_default();
            let home = home_of(&user, &passwd).ok_or_else(|| {
                Refusal::unauthorized(format_args!("the sandbox has no user {user:?}"))
            })?;
            if visit.directory == visit.home {
                visit.directory.clone_from(&home);
            }
            (visit.user, visit.home) = (user, home);
        }
        Ok(visit)
    }
}

impl Visit {
    pub(crate) fn new(slot: Arc<Slot>) -> Reply<Self> {
        let (handle, nature) = (slot.handle()?, slot.record().nature.clone());
        Ok(Self {
            slot,
            handle,
            user: nature.user,
            home: nature.home,
            directory: nature.directory,
            is_in_workspace: nature.is_in_workspace,
            parent: Parent::default(),
        })
    }

    pub(crate) fn resolve(&self, path: &str) -> Reply<PathBuf> {
        if path.len() > MAX_PATH_BYTES || path.contains('\0') {
            return Err(Refusal::bad(format_args!(
                "path: it has a NUL, or over {MAX_PATH_BYTES} bytes"
            )));
        }
        let (start, rest) = match path.strip_prefix("~/").or((path == "~").then_some("")) {
            Some(rest) => (&self.home, rest),
            None if self.is_in_workspace => (&self.directory, path),
            None => (&self.home, path),
        };
        Ok(Path::new(start).join(rest).components().collect())
    }

    /// With the sandbox's variables, and then `env`.
    pub(crate) fn job(
        &self,
        program: Program,
        env: &BTreeMap<String, String>,
        directory: Option<&str>,
    ) -> Reply<Job> {
        let (mut job, record) = (Job::new(program), self.slot.record());
        let own = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &record.id)];
        let given = record
            .wish
            .env
            .iter()
            .chain(env)
            .map(|(name, value)| (&**name, &**value));
        job.env = own
            .into_iter()
            .chain(given)
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        job.directory = Some(
            self.resolve(
                directory
                    .filter(|it| !it.is_empty())
                    .unwrap_or(&self.directory),
            )?,
        );
        job.user = Some(self.user.clone());
        Ok(job)
    }

    pub(crate) fn file_job(&self, action: FileAction, path: &str) -> Reply<FileJob> {
        Ok(FileJob {
            action: action.into(),
            path: self.resolve(path)?.into_os_string().into_encoded_bytes(),
            user: self.user.clone(),
            detailed: true,
            ..FileJob::default()
        })
    }

    pub(crate) async fn start(&self, job: FileJob) -> Reply<FileTask> {
        self.handle.work_on_files(job).await
    }

    pub(crate) async fn output_of(&self, job: FileJob) -> Reply<Vec<u8>> {
        self.start(job).await?.rest().await
    }

    /// Starts a command or a cell.
    pub(crate) async fn run(&self, job: Job, role: Role) -> Reply<Feed> {
        let parent = self.parent.clone();
        self.handle
            .call(move |it| it.start(&job, role, &parent))
            .await
    }
}
