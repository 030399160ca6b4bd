//! Servers on loopback, which remember what they were asked.

use std::convert::Infallible;
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

pub(crate) type Answer = Response<BoxBody<Bytes, Infallible>>;

pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Stands for a public authority, or a company's.
pub(crate) static AUTHORITY: LazyLock<CertifiedIssuer<KeyPair>> = LazyLock::new(|| {
    let mut parameters = CertificateParams::default();
    parameters
        .distinguished_name
        .push(DnType::CommonName, "mock authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap()
});

pub(crate) fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "it is the one that the proxy uses")]
    rustls::crypto::ring::default_provider().into()
}

pub(crate) fn answer(body: impl Into<Bytes>) -> Answer {
    Response::new(Full::new(body.into()).boxed())
}

pub(crate) struct Mock {
    pub(crate) port: u16,
    heads: Arc<Mutex<Vec<String>>>,
    connections: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl Mock {
    /// Speaks HTTP/1 and HTTP/2, within TLS if it has a `name`.
    pub(crate) fn start<F: Future<Output = Answer> + Send + 'static>(
        name: Option<&str>,
        handle: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let (port, tls) = (listener.local_addr().unwrap().port(), name.map(acceptor));
        let (heads, connections) = (
            Arc::<Mutex<Vec<String>>>::default(),
            Arc::<AtomicUsize>::default(),
        );
        let (log, count) = (heads.clone(), connections.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            log.lock().unwrap().push(head(&request));
            let answer = handle(request);
            async { Ok::<_, Infallible>(answer.await) }
        });
        let task = RUNTIME.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::SeqCst);
                let (service, tls, http) = (
                    service.clone(),
                    tls.clone(),
                    Builder::new(TokioExecutor::new()),
                );
                tokio::spawn(async move {
                    match tls {
                        None => {
                            http.serve_connection_with_upgrades(TokioIo::new(stream), service)
                                .await
                        }
                        Some(tls) => {
                            http.serve_connection_with_upgrades(
                                TokioIo::new(tls.accept(stream).await?),
                                service,
                            )
                            .await
                        }
                    }
                });
            }
        });
        Self {
            port,
            heads,
            connections,
            task,
        }
    }

    /// Answers each request with its own head.
    pub(crate) fn mirror(name: Option<&str>) -> Self {
        Self::start(name, |request| std::future::ready(answer(head(&request))))
    }

    /// The heads of all the requests so far.
    pub(crate) fn heard(&self) -> String {
        self.heads.lock().unwrap().concat()
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn head(request: &Request<Incoming>) -> String {
    let headers = (request.headers().iter())
        .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
    format!(
        "{} {} {:?}\n{}",
        request.method(),
        request.uri(),
        request.version(),
        String::from_iter(headers)
    )
}

fn acceptor(name: &str) -> TlsAcceptor {
    let (mut parameters, key) = (
        CertificateParams::new([name.to_owned()]).unwrap(),
        KeyPair::generate().unwrap(),
    );
    parameters.use_authority_key_identifier_extension = true;
    let chain = vec![parameters.signed_by(&key, &AUTHORITY).unwrap().into()];
    let mut config = (ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth())
    .with_single_cert(chain, key.into())
    .unwrap();
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Arc::new(config).into()
}
