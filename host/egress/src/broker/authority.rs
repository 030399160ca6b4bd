//! The certificate authority that guests trust. Its key stays on the host.

use std::collections::HashMap;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, fs};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::gate::lock;
use crate::policy::host::Host;
use crate::uplink::pem;
use crate::{Error, Result};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// How long a host's certificate is valid, on either side of now.
const VALIDITY: Duration = DAY.saturating_mul(30);
const MAX_CACHED: usize = 1024;

/// Signs a certificate for each host whose TLS the proxy opens.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    issued: Mutex<HashMap<String, (Instant, Arc<CertifiedKey>)>>,
}

impl Authority {
    /// Reads the key and the certificate at `path`, where it first makes them if there are none.
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                create(path).and_then(|()| fs::read(path))
            }
            read => read,
        };
        let bytes = bytes.map_err(Error::file("open the certificate authority", path))?;
        let decode = || {
            let key = KeyPair::try_from(&PrivateKeyDer::from_pem_slice(&bytes).ok()?).ok()?;
            Some(Self {
                issuer: Issuer::new(own_parameters(), key),
                certificate: pem(&CertificateDer::from_pem_slice(&bytes).ok()?),
                issued: Mutex::default(),
            })
        };
        decode().ok_or_else(|| {
            Error::Invalid(format!(
                "{path:?} is damaged; remove it, and keiki makes another"
            ))
        })
    }

    /// Its own certificate, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    pub(crate) fn issue(&self, host: &Host) -> std::io::Result<Arc<CertifiedKey>> {
        let name = host.to_string();
        if let Some((_, known)) = lock(&self.issued)
            .get(&name)
            .filter(|it| it.0.elapsed() < DAY)
        {
            return Ok(known.clone());
        }
        let new = Arc::new(self.sign(&name).map_err(std::io::Error::other)?);
        let mut issued = lock(&self.issued);
        if issued.len() >= MAX_CACHED {
            issued.clear();
        }
        issued.insert(name, (Instant::now(), new.clone()));
        Ok(new)
    }

    fn sign(
        &self,
        name: &str,
    ) -> std::result::Result<CertifiedKey, Box<dyn std::error::Error + Send + Sync>> {
        let (mut parameters, key) = (
            CertificateParams::new([name.to_owned()])?,
            KeyPair::generate()?,
        );
        parameters.distinguished_name = named("keiki proxy");
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Strict verifiers, such as Python's since 3.13, insist on it.
        parameters.use_authority_key_identifier_extension = true;
        parameters.not_before = (SystemTime::now() - VALIDITY).into();
        parameters.not_after = (SystemTime::now() + VALIDITY).into();
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        Ok(CertifiedKey::from_der(chain, key.into(), &provider())?)
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Authority")
    }
}

/// The cryptography of all of keiki's TLS.
pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but the alternative takes minutes to compile"
    )]
    rustls::crypto::ring::default_provider().into()
}

/// Saved guests go on trusting it, so it has the library's dates, which span centuries.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = named("keiki sandbox authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

fn named(name: &str) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    subject.push(DnType::CommonName, name);
    subject
}

/// Only its owner can read the file. Of two that are made at once, the first stays.
fn create(path: &Path) -> std::io::Result<()> {
    let key = KeyPair::generate().map_err(std::io::Error::other)?;
    let certificate = own_parameters()
        .self_signed(&key)
        .map_err(std::io::Error::other)?;
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory)?;
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all((key.serialize_pem() + &certificate.pem()).as_bytes())?;
    draft.as_file().sync_all()?;
    match draft.into_temp_path().persist_noclobber(path) {
        Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
        _ => fs::File::open(directory)?.sync_all(),
    }
}
