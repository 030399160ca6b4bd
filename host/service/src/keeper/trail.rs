//! One sandbox's part of the audit log and of the traces.

use std::sync::{Arc, Mutex};

use keiki_audit::{Log, Scope};
use keiki_sandbox::egress::{Event, Observer};
use serde::Serialize;
use serde_json::json;

use crate::lock;
use crate::telemetry::{Parent, Span, Tracing};
use crate::{Result, token};

/// Where the doings of all sandboxes are written.
pub(crate) struct Books {
    pub(crate) log: Log,
    pub(crate) tracing: Option<Tracing>,
}

#[derive(Clone)]
pub(crate) struct Trail(Arc<Shared>);

struct Shared {
    books: Arc<Books>,
    tenant: String,
    sandbox: String,
    /// The command or the cell that was started last, to which connections are put down.
    latest_run: Mutex<String>,
}

impl Trail {
    pub(crate) fn new(books: &Arc<Books>, tenant: &str, sandbox: &str) -> Self {
        Self(Arc::new(Shared {
            books: books.clone(),
            tenant: tenant.into(),
            sandbox: sandbox.into(),
            latest_run: Mutex::default(),
        }))
    }

    pub(crate) fn tenant(&self) -> &str {
        &self.0.tenant
    }

    pub(crate) fn sandbox(&self) -> &str {
        &self.0.sandbox
    }

    /// Records what is about to be done, and returns its run's id. On failure it must not be done.
    pub(crate) fn begin(&self, kind: &str, details: &impl Serialize) -> Result<String> {
        let run = token::random::<8>()?;
        if kind != "file" {
            lock(&self.0.latest_run).clone_from(&run);
        }
        self.write(&run, kind, details).map(|()| run)
    }

    /// Records what has happened, and cannot be undone.
    pub(crate) fn note(&self, run: &str, kind: &str, details: &impl Serialize) {
        if let Err(error) = self.write(run, kind, details) {
            tracing::error!(
                sandbox = self.sandbox(),
                run,
                kind,
                ?error,
                "an audit record is lost"
            );
        }
    }

    /// Records a step in the sandbox's life.
    pub(crate) fn note_step(&self, action: &str) {
        self.note("", "sandbox", &json!({ "action": action }));
    }

    pub(crate) fn span(&self, kind: &'static str, run: &str, parent: &Parent) -> Option<Span> {
        let Shared {
            books,
            tenant,
            sandbox,
            ..
        } = &*self.0;
        Some(books.tracing.as_ref()?.start(
            kind,
            Scope {
                tenant,
                sandbox,
                run,
            },
            parent,
        ))
    }

    pub(crate) fn observer(&self) -> Observer {
        let trail = self.clone();
        Observer::new(move |event| {
            let sandbox = trail.sandbox().to_owned();
            if event.reason.is_some() {
                tracing::warn!(sandbox, "{event}");
            }
            let mut event = Event::clone(event);
            event.sandbox = sandbox;
            let run = lock(&trail.0.latest_run).clone();
            trail.note(&run, "network", &event);
        })
    }

    fn write(&self, run: &str, kind: &str, details: &impl Serialize) -> Result<()> {
        let Shared {
            books,
            tenant,
            sandbox,
            ..
        } = &*self.0;
        Ok(books.log.append(
            Scope {
                tenant,
                sandbox,
                run,
            },
            kind,
            details,
        )?)
    }
}
