//! Has programs trust the host's authorities: by the system's bundle, and by variables for those
//! that bring a bundle of their own.

use std::path::Path;
use std::{fs, io};

pub(crate) const DIRECTORY: &str = "/run/keiki";
const AUTHORITIES: &str = "/run/keiki/authorities.crt";
/// Where Debian and Alpine, Fedora, openSUSE and others keep the bundle.
const BUNDLES: [&str; 5] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/var/lib/ca-certificates/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const BUNDLE_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
];
const BEGIN: &str = "\n# keiki's authorities\n";
const END: &str = "# end of keiki's authorities\n";

#[derive(Default)]
pub(crate) struct Trust {
    certificates: String,
    /// The image's bundle, and its size with the certificates in it.
    bundle: Option<(&'static str, u64)>,
}

impl Trust {
    pub(super) fn replace(&mut self, certificates: String) -> io::Result<()> {
        if certificates == self.certificates {
            return Ok(());
        }
        fs::create_dir_all(DIRECTORY)?;
        fs::write(AUTHORITIES, &certificates)?;
        self.certificates = certificates;
        self.amend()
    }

    /// The entries for a job's environment.
    pub(crate) fn variables(&mut self) -> Vec<Vec<u8>> {
        if self.certificates.is_empty() {
            return Vec::new();
        }
        // A package may have written the bundle anew. If this fails, the job can still run.
        if !(self.bundle)
            .is_some_and(|(path, size)| fs::metadata(path).is_ok_and(|it| it.len() == size))
        {
            let _ = self.amend();
        }
        // Without a bundle of the image's, these would take away the programs' own.
        let bundle = (self.bundle.iter())
            .flat_map(|(path, _)| BUNDLE_VARIABLES.map(|name| format!("{name}={path}")));
        (bundle
            .chain([format!("NODE_EXTRA_CA_CERTS={AUTHORITIES}")])
            .map(Vec::from))
        .collect()
    }

    fn amend(&mut self) -> io::Result<()> {
        self.bundle = None;
        if let Some(path) = BUNDLES.into_iter().find(|it| Path::new(it).is_file()) {
            let text = without_ours(&fs::read_to_string(path)?) + BEGIN + &self.certificates + END;
            fs::write(path, &text)?;
            self.bundle = Some((path, text.len() as u64));
        }
        Ok(())
    }
}

/// If the file at `path` is the root's bundle `name`, its text as a layer is to keep it.
pub(crate) fn original(name: &Path, path: &Path) -> Option<String> {
    let is_bundle = BUNDLES
        .iter()
        .any(|it| Path::new("/").join(name) == Path::new(it));
    is_bundle.then(|| Some(without_ours(&fs::read_to_string(path).ok()?)))?
}

fn without_ours(bundle: &str) -> String {
    let parts = (bundle.split_once(BEGIN))
        .and_then(|(before, rest)| Some([before, rest.split_once(END)?.1]));
    parts.unwrap_or([bundle, ""]).concat()
}
