//! What E2B's protocol lacks, under `/keiki/v1`. The types and comments here are its OpenAPI text.

mod artifacts;
mod audit;
mod run;
mod sandboxes;
mod secrets;
mod workspace;

use std::sync::Arc;

use axum::extract::State;
use axum::routing::get;
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(crate) use self::artifacts::ARTIFACTS_PAGE;
pub(crate) use self::audit::AuditPage;
#[cfg(feature = "fuzzing")]
pub(crate) use self::run::Run;
use crate::fleet::Fleet;

type Service = State<Arc<Fleet>>;

#[derive(OpenApi)]
#[openapi(
    info(title = "keiki", description = "What keiki adds to E2B's protocol.", version = "1"),
    security(("key" = []))
)]
struct Outline;

pub(crate) fn routes() -> Router<Arc<Fleet>> {
    let routes = OpenApiRouter::new()
        .routes(routes!(run::run))
        .routes(routes!(sandboxes::create))
        .routes(routes!(sandboxes::patch))
        .routes(routes!(sandboxes::roll_back))
        .routes(routes!(artifacts::keep_file))
        .routes(routes!(artifacts::upload, artifacts::list_artifacts))
        .routes(routes!(artifacts::download, artifacts::remove_artifact))
        .routes(routes!(secrets::list_secrets))
        .routes(routes!(secrets::set_secret, secrets::remove_secret))
        .routes(routes!(audit::query_audit));
    let (routes, mut text) = (OpenApiRouter::with_openapi(Outline::openapi())
        .nest("/keiki/v1", routes))
    .split_for_parts();
    let key = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("X-API-Key")));
    text.components
        .get_or_insert_default()
        .add_security_scheme("key", key);
    routes.route("/keiki/v1/openapi.json", get(Json(text)))
}
