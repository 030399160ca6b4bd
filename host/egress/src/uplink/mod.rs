//! How the host itself reaches servers: its network, its company's proxy, and whom it trusts.

mod dial;
mod route;

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::{env, fmt, fs};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

pub(crate) use self::dial::{Forwarder, Server};
pub use self::route::{Direct, Route};
use crate::broker::provider;
use crate::{Error, Result};

/// The host's side of every connection. Many sandboxes can share one.
pub struct Uplink {
    route: Arc<dyn Route>,
    proxies: Option<Matcher>,
    authorities: Vec<CertificateDer<'static>>,
    api_ports: Vec<u16>,
    tls: OnceLock<Arc<RootCertStore>>,
}

impl Uplink {
    /// Names a file of certificates to [trust](Self::trust).
    pub const CA_VARIABLE: &str = "KEIKI_PROXY_CA";

    /// Dials every server by `route`, and trusts the system's authorities.
    pub fn new(route: impl Route + 'static) -> Self {
        Self {
            route: Arc::new(route),
            proxies: None,
            authorities: Vec::new(),
            api_ports: Vec::new(),
            tls: OnceLock::new(),
        }
    }

    /// The same, with `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY`, `NO_PROXY` and [`Self::CA_VARIABLE`].
    pub fn from_env(route: impl Route + 'static) -> Result<Self> {
        let uplink = Self {
            proxies: Some(Matcher::from_env()),
            ..Self::new(route)
        };
        let Some(path) = env::var_os(Self::CA_VARIABLE).filter(|it| !it.is_empty()) else {
            return Ok(uplink);
        };
        let bytes =
            fs::read(&path).map_err(Error::file("read the proxy's CA,", Path::new(&path)))?;
        (uplink.trust(&bytes)).map_err(|why| Error::Invalid(format!("cannot use {path:?}: {why}")))
    }

    /// Goes through the HTTP proxy at `url`, except to the hosts in `except`, a list as in `NO_PROXY`.
    #[must_use]
    pub fn through(mut self, url: &str, except: &str) -> Self {
        self.proxies = Some(Matcher::builder().all(url).no(except).build());
        self
    }

    /// Also trusts these `certificates`, as PEM or one as DER, and has guests do so.
    pub fn trust(mut self, certificates: &[u8]) -> Result<Self> {
        let text = keiki_text::decode(certificates);
        let found = match &text {
            Ok(text) => CertificateDer::pem_slice_iter(text.as_bytes()).collect(),
            Err(_) => Ok(vec![certificates.to_vec().into()]),
        };
        let found: Vec<_> = found.unwrap_or_default();
        let (_, wrong) = RootCertStore::empty().add_parsable_certificates(found.clone());
        if found.is_empty() || wrong > 0 {
            return Err(Error::Invalid(
                "expected certificates, as PEM or DER".into(),
            ));
        }
        self.authorities.extend(found);
        Ok(self)
    }

    /// Keeps guests from this machine's `port`, on which keiki's API listens, unless a rule names
    /// the very address and port.
    #[must_use]
    pub fn guard_api(mut self, port: u16) -> Self {
        self.api_ports.push(port);
        self
    }

    /// What was given to [`trust`](Self::trust), as PEM.
    pub fn certificates(&self) -> String {
        self.authorities.iter().map(|it| pem(it)).collect()
    }

    /// Its network, without the proxy.
    pub fn route(&self) -> &dyn Route {
        &*self.route
    }

    /// Whom it trusts. The first call reads the system's authorities.
    #[doc(hidden)]
    pub fn tls_config(&self) -> std::result::Result<ClientConfig, rustls::Error> {
        let roots = self.tls.get_or_init(|| {
            let (mut roots, system) = (
                RootCertStore::empty(),
                rustls_native_certs::load_native_certs(),
            );
            roots.add_parsable_certificates(
                system.certs.into_iter().chain(self.authorities.clone()),
            );
            roots.into()
        });
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?;
        Ok(builder
            .with_root_certificates(roots.clone())
            .with_no_client_auth())
    }
}

/// A proxy's address may hold a password.
impl fmt::Debug for Uplink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Uplink")
    }
}

pub(crate) fn pem(certificate: &[u8]) -> String {
    const BYTES_PER_LINE: usize = 48;
    let lines = certificate
        .chunks(BYTES_PER_LINE)
        .map(|it| BASE64_STANDARD.encode(it) + "\n");
    format!(
        "-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n",
        String::from_iter(lines)
    )
}
