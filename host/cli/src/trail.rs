//! What the commands that start a sandbox write to the audit log.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use keiki_audit::{Digest, Digests, Log, Scope, job_start, sandbox_start};
use keiki_sandbox::egress::Observer;
use keiki_sandbox::{Description, Home, Job, Options, Outcome, Sandbox};
use serde::Serialize;
use serde_json::json;

use crate::notice;

const TENANT: &str = "local";

/// The log, and the sandbox's id once it has one.
#[derive(Clone)]
pub(crate) struct Trail(Arc<(Log, OnceLock<String>)>);

impl Trail {
    pub(crate) fn open(home: &Home) -> Result<Self> {
        let log =
            Log::open(&home.audit()).context("cannot write the audit log, so nothing is run")?;
        Ok(Self(Arc::new((log, OnceLock::new()))))
    }

    /// Records each connection, and passes it on to `next`.
    pub(crate) fn observer(&self, next: Option<Observer>) -> Observer {
        // The proxy's threads may outlast the run, and must not keep the log from being closed.
        let trail = Arc::downgrade(&self.0);
        Observer::new(move |event| {
            trail
                .upgrade()
                .into_iter()
                .for_each(|it| Self(it).note("network", event));
            next.iter().for_each(|it| it.tell(event));
        })
    }

    /// Records that it came `from` a template or a `saved` snapshot, and what it may reach.
    pub(crate) fn note_start(
        &self,
        sandbox: &Sandbox,
        from: &str,
        saved: Option<&Description>,
        options: &Options,
    ) {
        self.0.1.get_or_init(|| sandbox.id().into());
        self.note(
            "sandbox",
            &sandbox_start(from, saved, options, &sandbox.policy()),
        );
    }

    pub(crate) fn note_policy(&self, sandbox: &Sandbox) {
        let network = keiki_audit::network(&sandbox.policy());
        self.note(
            "sandbox",
            &json!({"action": "network changed", "network": network}),
        );
    }

    pub(crate) fn note_save(&self, name: &str) {
        self.note("sandbox", &json!({"action": "saved", "name": name}));
    }

    /// On failure, the job must not be started.
    pub(crate) fn begin_job(&self, job: &Job, attached: Option<u32>) -> Result<()> {
        if let Some(id) = attached {
            return self.begin("process", &json!({"action": "attach", "id": id}));
        }
        let (kind, details) = job_start(job).context("the audit log has no form for such a job")?;
        self.begin(kind, &details)
    }

    /// On failure, what the record tells of must not be done.
    pub(crate) fn begin(&self, kind: &str, details: &impl Serialize) -> Result<()> {
        (self.write(kind, details)).context("cannot write the audit log, so nothing is run")
    }

    /// Without an `outcome`, the sandbox has stopped first.
    pub(crate) fn end(&self, outcome: Option<&Outcome>, digests: &Digests) {
        self.note("exit", &digests.job_end(outcome.ok_or("stopped")));
    }

    /// Records a patch or an artifact, unless it has gone to a stream and cannot be read back.
    pub(crate) fn note_file(&self, kind: &str, path: &Path) {
        let digest = || {
            let (mut file, mut digest, mut buffer) =
                (File::open(path)?, Digest::default(), vec![0; 64 << 10]);
            while let count @ 1.. = file.read(&mut buffer)? {
                digest.update(buffer.split_at(count).0);
            }
            io::Result::Ok(digest)
        };
        let digest = crate::run::replaceable(path).and_then(|_| digest().ok());
        self.note(
            kind,
            &json!({"path": path.to_string_lossy(), "digest": digest}),
        );
    }

    pub(crate) fn note(&self, kind: &str, details: &impl Serialize) {
        if let Err(error) = self.write(kind, details) {
            notice(format_args!(
                "warning: the audit log lacks a record: {error}"
            ));
        }
    }

    fn write(&self, kind: &str, details: &impl Serialize) -> keiki_audit::Result<()> {
        let (log, id) = &*self.0;
        let id = id.get().map_or("", String::as_str);
        log.append(
            Scope {
                tenant: TENANT,
                sandbox: id,
                run: id,
            },
            kind,
            details,
        )
    }
}
