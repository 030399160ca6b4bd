//! How a host may be reached: with or without TLS, trusting whom, and through which proxy.
//!
//! A registry sends its client on to token servers and storage, so each address is judged anew.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};

use super::url::Url;
use crate::Settings;
use crate::error::{Error, Result, cannot};
use crate::manifest::without_bom;

/// For the lookup of a name, and again for the connection with its handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Routes {
    /// As references spell it.
    pub(super) registry: String,
    registry_is_local: bool,
    settings: Settings,
    agents: Mutex<HashMap<(bool, String, u16), Agent>>,
}

impl Routes {
    pub(super) fn new(root: &Url, registry: &str, settings: &Settings) -> Self {
        Self {
            registry: registry.to_owned(),
            registry_is_local: is_loopback(root),
            settings: settings.clone(),
            agents: Mutex::default(),
        }
    }

    /// A distant registry may not point at the plain services of this machine.
    pub(super) fn allows(&self, url: &Url) -> bool {
        url.is_tls() || self.is_insecure(url) || (self.registry_is_local && is_loopback(url))
    }

    /// The agent for an address. It keeps connections open between requests.
    pub(super) fn agent(&self, url: &Url) -> Result<Agent> {
        if !self.allows(url) {
            let host = url.authority();
            return Err(Error::PlainHttp { host });
        }
        let mut agents = self.agents.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(agent) = agents.get(&url.origin()) {
            return Ok(agent.clone());
        }
        keiki_resolver::use_built_in_lookups();
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the alternative takes minutes to compile"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(self.roots()?)
            .disable_verification(self.is_insecure(url));
        let stall = Some(self.settings.stall);
        let config = Agent::config_builder()
            .user_agent(concat!("keiki/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(self.proxy(url)?)
            .tls_config(tls.build())
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_recv_response(stall)
            .timeout_per_read(stall)
            .timeout_per_write(stall);
        let agent = config.build().new_agent();
        agents.insert(url.origin(), agent.clone());
        Ok(agent)
    }

    fn is_insecure(&self, url: &Url) -> bool {
        entries(&self.settings.insecure_registries).any(|entry| {
            // People copy the address from a browser.
            let entry = entry.split_once("://").map_or(&*entry, |(_, rest)| rest);
            covers(entry.trim_end_matches('/'), url, false)
        })
    }

    fn proxy(&self, url: &Url) -> Result<Option<Proxy>> {
        let (name, address) = match url.is_tls() {
            true => ("HTTPS_PROXY", &self.settings.https_proxy),
            false => ("HTTP_PROXY", &self.settings.http_proxy),
        };
        let exempts = |e: String| e == "*" || covers(e.trim_start_matches(['*', '.']), url, true);
        let is_direct = is_loopback(url) || entries(&self.settings.no_proxy).any(exempts);
        let Some(address) = address.as_ref().filter(|_| !is_direct) else {
            return Ok(None);
        };
        match Proxy::new(address.trim()) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => {
                Ok(Some(proxy))
            }
            // The address is not repeated, because it can hold a password.
            _ => Err(Error::Invalid(format!(
                "{name}, or ALL_PROXY in its place, must be an http:// or https:// address"
            ))),
        }
    }

    /// The registry's own authorities also vouch for its token server and its storage.
    fn roots(&self) -> Result<RootCerts> {
        let mut roots = match self.settings.system_roots {
            true => rustls_native_certs::load_native_certs().certs,
            false => Vec::new(),
        };
        let directories = self.settings.certs_dirs.iter();
        // The daemon's directory may be closed to an ordinary user, who may not need it.
        let listings = directories.flat_map(|dir| fs::read_dir(dir.join(&self.registry)));
        for path in listings.flatten().flatten().map(|entry| entry.path()) {
            if path.extension().is_none_or(|extension| extension != "crt") {
                continue;
            }
            let pem = fs::read(&path).map_err(cannot("read", &path))?;
            let found = CertificateDer::pem_slice_iter(without_bom(&pem));
            match found.collect::<Result<Vec<_>, _>>() {
                Ok(found) if !found.is_empty() => roots.extend(found),
                _ => {
                    let problem = format!("{} holds no certificate as PEM", path.display());
                    return Err(Error::Invalid(problem));
                }
            }
        }
        let roots = roots.iter().map(|r| Certificate::from_der(r).to_owned());
        Ok(RootCerts::Specific(Arc::new(roots.collect())))
    }
}

fn is_loopback(url: &Url) -> bool {
    url.host() == "localhost" || url.address().is_some_and(|address| address.is_loopback())
}

fn entries(list: &str) -> impl Iterator<Item = String> {
    let entries = list.split([',', ' ']).filter(|entry| !entry.is_empty());
    entries.map(str::to_ascii_lowercase)
}

/// Whether `HOST`, `HOST:PORT` or `ADDRESS/BITS` covers an address.
fn covers(entry: &str, url: &Url, with_subdomains: bool) -> bool {
    if let Ok(network) = entry.parse::<IpNet>() {
        return url.address().is_some_and(|it| network.contains(&it));
    }
    let name = entry.strip_suffix(&format!(":{}", url.port()));
    match url.host().strip_suffix(name.unwrap_or(entry)) {
        Some("") => true,
        Some(subdomain) => with_subdomains && subdomain.ends_with('.'),
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap()
    }

    fn routes(settings: &Settings) -> Routes {
        Routes::new(&url("https://far.example/v2/"), "far.example", settings)
    }

    #[test]
    fn plain_http_is_only_for_listed_hosts_and_between_loopback_addresses() {
        let settings = Settings {
            insecure_registries: "http://A.example:5000/, b.example,192.0.2.0/24".into(),
            ..Settings::default()
        };
        let far = routes(&settings);
        for (text, allowed) in [
            ("http://a.example:5000", true),
            ("http://a.example:5001", false),
            ("http://b.example:5001", true),
            ("http://sub.b.example", false),
            ("http://192.0.2.7:5000", true),
            ("http://198.51.100.7", false),
            ("http://127.0.0.1", false),
        ] {
            assert_eq!(far.allows(&url(text)), allowed, "{text}");
        }
        let near = Routes::new(&url("https://localhost/v2/"), "localhost", &settings);
        assert!(near.allows(&url("http://[::1]:5000")));
        assert!(!near.allows(&url("http://localhost.example")));
    }

    #[test]
    fn the_proxy_is_skipped_for_loopback_and_for_exempt_hosts() {
        let routes = routes(&Settings {
            https_proxy: Some("proxy.example:3128".into()),
            http_proxy: Some("socks5://me:sesame@proxy.example".into()),
            no_proxy: "corp.example, .lab.example,192.0.2.0/24".into(),
            ..Settings::default()
        });
        for (text, proxied) in [
            ("https://far.example", true),
            ("https://notcorp.example", true),
            ("https://corp.example", false),
            ("https://a.corp.example", false),
            ("https://a.lab.example", false),
            ("https://192.0.2.1", false),
            ("https://localhost:5000", false),
        ] {
            let proxy = routes.proxy(&url(text)).unwrap();
            assert_eq!(proxy.is_some(), proxied, "{text}");
        }
        let error = routes.proxy(&url("http://far.example")).unwrap_err();
        assert!(error.to_string().starts_with("HTTP_PROXY"));
        assert!(!error.to_string().contains("sesame"));
    }
}
