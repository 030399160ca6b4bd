//! Why the service cannot run, and why a request fails.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The result of a call to this library.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure of the service's own.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a stored thing cannot be used, for the reason given.
    #[error("{0}")]
    Invalid(String),
    /// A file cannot be read or written.
    #[error("cannot {action} {path:?}")]
    File {
        /// A verb.
        action: &'static str,
        /// Its object.
        path: PathBuf,
        /// The system's reason.
        source: io::Error,
    },
    /// The system lacks a thread, a descriptor or the like.
    #[error(transparent)]
    System(#[from] io::Error),
    /// The database has failed.
    #[error("cannot use the service's database")]
    Database(#[from] rusqlite::Error),
    /// The audit log has failed.
    #[error("cannot write the audit log")]
    Audit(#[from] keiki_audit::Error),
    /// A template or a sandbox has failed.
    #[error(transparent)]
    Sandbox(#[from] keiki_sandbox::Error),
}

impl Error {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::File {
            action,
            path: path.into(),
            source,
        }
    }
}

/// What a request comes to.
pub(crate) type Reply<T> = std::result::Result<T, Refusal>;

/// What a client is told in place of an answer.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl Display) -> Self {
        let message = message.to_string();
        Self { status, message }
    }

    /// Another service's.
    pub(crate) fn of_answer(status: StatusCode, body: &[u8]) -> Self {
        let failure = serde_json::from_slice::<Failure>(body);
        Self::new(
            status,
            failure.map_or_else(|_| status.to_string(), |it| it.message),
        )
    }

    pub(crate) fn bad(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(crate) fn unauthorized(message: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub(crate) fn forbidden(message: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub(crate) fn too_many(message: impl Display) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub(crate) fn busy(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub(crate) fn unserved(what: impl Display) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            format_args!("keiki does not serve {what}"),
        )
    }

    /// For a request to a sandbox that is not running. The SDKs look for these last words.
    pub(crate) fn gone() -> Self {
        Self::new(StatusCode::BAD_GATEWAY, "the sandbox was not found")
    }
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |it| it.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use keiki_sandbox::Error as Sandbox;
        let message = with_causes(&error);
        match error {
            Error::Sandbox(Sandbox::Invalid(_) | Sandbox::Egress(_)) => Self::bad(message),
            Error::Sandbox(Sandbox::UnknownTemplate(name)) => {
                Self::not_found(format_args!("the template {name:?} was not found"))
            }
            Error::System(it) if it.kind() == io::ErrorKind::QuotaExceeded => {
                Self::too_many(message)
            }
            _ => {
                tracing::error!(message);
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
            }
        }
    }
}

impl From<keiki_sandbox::Error> for Refusal {
    fn from(error: keiki_sandbox::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

/// The body of every failure.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct Failure {
    /// The HTTP status again.
    code: u16,
    /// What is wrong, beginning with the field if it is one.
    message: String,
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let Self { status, message } = self;
        let mut response = (
            status,
            Json(Failure {
                code: status.as_u16(),
                message,
            }),
        )
            .into_response();
        if matches!(
            status,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        ) {
            (response.headers_mut()).insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
