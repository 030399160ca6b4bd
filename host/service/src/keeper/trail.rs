//! One sandbox's part of the audit log and of the traces.

use std::sync::Arc;

use keiki_audit::{Log, Scope};
use keiki_sandbox::egress::{Event, Observer};
use serde::Serialize;
use serde_json::json;

use crate::telemetry::{Parent, Span, Tracing};
use crate::{Result, token};

/// Where the doings of all sandboxes are written.
pub(crate) struct Books {
    pub(crate) log: Log,
    pub(crate) tracing: Option<Tracing>,
}

#[derive(Clone)]
pub(crate) struct Trail(Arc<(Arc<Books>, String, String)>);

impl Trail {
    pub(crate) fn new(books: &Arc<Books>, tenant: &str, sandbox: &str) -> Self {
        Self(Arc::new((books.clone(), tenant.into(), sandbox.into())))
    }

    pub(crate) fn sandbox(&self) -> &str {
        &self.0.2
    }

    /// Records what is about to be done, and returns its run's id. On failure it must not be done.
    pub(crate) fn begin(&self, kind: &str, details: &impl Serialize) -> Result<String> {
        let run = token::random::<8>()?;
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
        let (books, tenant, sandbox) = &*self.0;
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
            trail.note("", "network", &event);
        })
    }

    fn write(&self, run: &str, kind: &str, details: &impl Serialize) -> Result<()> {
        let (books, tenant, sandbox) = &*self.0;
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
