//! An OpenTelemetry span for each command and cell, sent by OTLP over HTTP.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, Request, Response, Uri, header};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use keiki_audit::Scope;
use keiki_sandbox::Network;
use keiki_sandbox::egress::{Direct, Uplink};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Span as _, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio_rustls::TlsConnector;

use crate::request::header;
use crate::{Error, Result};

const ENDPOINTS: [&str; 2] = [
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
];
const EXPORT_TIME: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 1 << 20;

/// The caller's span, if it has named one.
#[derive(Clone, Default)]
pub(crate) struct Parent(Context);

impl Parent {
    pub(crate) fn of(headers: &HeaderMap) -> Self {
        let field = |name: &str| Some((name.to_owned(), header(headers, name)?.to_owned()));
        let fields: HashMap<_, _> = ["traceparent", "tracestate"]
            .into_iter()
            .filter_map(field)
            .collect();
        Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &fields))
    }

    pub(crate) fn trace_id(&self) -> Option<String> {
        (self.0.has_active_span()).then(|| self.0.span().span_context().trace_id().to_string())
    }
}

pub(crate) struct Tracing {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Tracing {
    /// There is none unless OpenTelemetry's usual variables name a collector.
    pub(crate) fn from_env(network: &Network, runtime: &Handle) -> Result<Option<Self>> {
        let is_set = |name: &str| std::env::var_os(name).is_some_and(|it| !it.is_empty());
        if !ENDPOINTS.into_iter().any(is_set) {
            return Ok(None);
        }
        let courier = Courier {
            uplink: (network.uplink.clone()).unwrap_or_else(|| Uplink::new(Direct).into()),
            runtime: runtime.clone(),
        };
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(courier)
            .build();
        let exporter =
            exporter.map_err(|why| Error::Invalid(format!("cannot send traces: {why}")))?;
        let resource = match is_set("OTEL_SERVICE_NAME") {
            true => Resource::builder(),
            false => Resource::builder().with_service_name("keiki"),
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        let tracer = provider.tracer("keiki");
        Ok(Some(Self { provider, tracer }))
    }

    pub(crate) fn start(&self, kind: &'static str, scope: Scope<'_>, parent: &Parent) -> Span {
        let names = [
            ("keiki.run.id", scope.run),
            ("keiki.sandbox.id", scope.sandbox),
            ("keiki.tenant", scope.tenant),
        ];
        let builder = SpanBuilder::from_name(kind)
            .with_kind(SpanKind::Server)
            .with_attributes(names.map(|(key, value)| KeyValue::new(key, value.to_owned())));
        Span(builder.start_with_context(&self.tracer, &parent.0))
    }

    pub(crate) fn flush(&self) {
        if let Err(error) = self.provider.shutdown() {
            tracing::warn!(%error, "the last spans are lost");
        }
    }
}

pub(crate) struct Span(opentelemetry_sdk::trace::Span);

impl Span {
    pub(crate) fn end(mut self, status: Option<u8>, reason: &str) {
        (self.0).set_attributes(status.map(|it| KeyValue::new("process.exit.code", i64::from(it))));
        (self.0).set_attribute(KeyValue::new("keiki.reason", reason.to_owned()));
        if status != Some(0) {
            self.0.set_status(Status::error(reason.to_owned()));
        }
        self.0.end();
    }
}

/// Reaches the collector as the service reaches all else, which in an emulated host is by errand.
#[derive(Debug)]
struct Courier {
    uplink: Arc<Uplink>,
    runtime: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Courier {
    async fn send_bytes(
        &self,
        request: Request<Bytes>,
    ) -> std::result::Result<Response<Bytes>, HttpError> {
        // This is the exporter's own thread, which may block.
        let stream = dial(&self.uplink, request.uri());
        let uplink = self.uplink.clone();
        let sending = async move {
            tokio::time::timeout(EXPORT_TIME, deliver(&uplink, stream?, request)).await?
        };
        let answer = self.runtime.spawn(sending).await?;
        answer.inspect_err(|error| tracing::warn!(%error, "cannot send traces"))
    }
}

fn host_of(uri: &Uri) -> &str {
    uri.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_tls(uri: &Uri) -> bool {
    uri.scheme_str() == Some("https")
}

fn dial(uplink: &Uplink, uri: &Uri) -> io::Result<std::net::TcpStream> {
    let (route, port) = (
        uplink.route(),
        uri.port_u16().unwrap_or(if is_tls(uri) { 443 } else { 80 }),
    );
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in route.resolve(host_of(uri))? {
        outcome = outcome.or_else(|_| route.connect((address, port).into(), EXPORT_TIME));
    }
    outcome
}

async fn deliver(
    uplink: &Uplink,
    stream: std::net::TcpStream,
    request: Request<Bytes>,
) -> std::result::Result<Response<Bytes>, HttpError> {
    trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
    impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}

    stream.set_nonblocking(true)?;
    let (mut request, uri) = (request.clone().map(Full::new), request.uri());
    let mut stream: Box<dyn Stream> = Box::new(tokio::net::TcpStream::from_std(stream)?);
    if is_tls(uri) {
        let tls = TlsConnector::from(Arc::new(uplink.tls_config()?));
        stream = Box::new(
            tls.connect(host_of(uri).to_owned().try_into()?, stream)
                .await?,
        );
    }
    let site = uri.authority().map_or("", |it| it.as_str());
    request.headers_mut().insert(header::HOST, site.parse()?);
    *request.uri_mut() = uri
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await?;
    Ok(Response::from_parts(head, body.to_bytes()))
}
