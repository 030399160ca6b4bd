//! A client for one repository, after the OCI distribution specification.
//!
//! Each layer below has one concern: `retry` tries again, `auth` answers a 401, `http` follows
//! redirects, and `route` decides how a host may be reached.

mod auth;
mod credentials;
mod download;
mod http;
mod retry;
mod route;
mod url;

use keiki_toolchain::Job;
use ureq::http::Method;

use self::auth::Auth;
use self::download::Download;
pub(crate) use self::http::Body;
use self::http::{Client, Request, Response};
use self::retry::retrying;
use self::url::Url;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::manifest::{Kind, MANIFEST_TYPES, OCI_MANIFEST};
use crate::{Reference, Settings};

pub(crate) struct Registry {
    reference: Reference,
    /// The API's root, `/v2/`.
    root: Url,
    client: Client,
    auth: Auth,
    settings: Settings,
}

impl Registry {
    /// `actions` are the rights to ask for, as a token's scope spells them.
    pub(crate) fn connect(
        reference: &Reference,
        actions: &str,
        settings: &Settings,
        job: &Job,
    ) -> Result<Self> {
        let secure = Url::parse(&format!("https://{}/v2/", reference.server()))?;
        let plain = Url::parse(&format!("http://{}/v2/", reference.server()))?;
        let client = Client::new(&secure, &reference.registry, settings);
        let answers = |root: &Url| {
            let response = client.send(Request::new(Method::GET, root.clone()), job);
            response.map(|_| root.clone())
        };
        // Like Docker, prefer TLS even where it is not required.
        let root = match client.routes.allows(&plain) {
            true => retrying(settings, job, || match answers(&secure) {
                Err(Error::Connection { .. } | Error::PlainHttp { .. }) => answers(&plain),
                other => other,
            })?,
            false => secure,
        };
        Ok(Self {
            reference: reference.clone(),
            root,
            client,
            auth: Auth::new(reference, actions, settings),
            settings: settings.clone(),
        })
    }

    /// The manifest or index that the reference names, verified, and its digest.
    pub(crate) fn named_manifest(&self, job: &Job) -> Result<(Digest, Vec<u8>)> {
        let (claimed, manifest) = self.manifest(&self.reference.version(), job)?;
        let digest = self.reference.digest.clone().or(claimed);
        let digest = digest.unwrap_or_else(|| Digest::of(&manifest));
        digest.verify(&manifest)?;
        Ok((digest, manifest))
    }

    /// The digest that the registry claims for a manifest, and the manifest, unverified.
    pub(crate) fn manifest(&self, version: &str, job: &Job) -> Result<(Option<Digest>, Vec<u8>)> {
        let request = self.request(Method::GET, &format!("manifests/{version}"))?;
        let request = request.header("accept", MANIFEST_TYPES.join(", "));
        retrying(&self.settings, job, || {
            let mut response = self.send(&request, job)?;
            // Schema 1's digest leaves out its signature. It is refused later, by name.
            let is_signed = response.header("content-type").ends_with("+prettyjws");
            let claimed = Digest::parse(response.header("docker-content-digest")).ok();
            let manifest = response.read_all(Kind::MANIFEST, job)?;
            Ok((claimed.filter(|_| !is_signed), manifest))
        })
    }

    pub(crate) fn blob<'a>(
        &'a self,
        digest: &Digest,
        bytes: u64,
        job: &Job<'a>,
    ) -> Result<Download<'a>> {
        Download::start(self, digest, bytes, job)
    }

    /// Uploads a blob, unless the repository has it.
    pub(crate) fn put_blob(&self, digest: &Digest, body: &Body, job: &Job) -> Result<()> {
        let ask = self.request(Method::HEAD, &format!("blobs/{digest}"))?;
        let begin = self.request(Method::POST, "blobs/uploads/")?;
        let begin = begin.body("application/octet-stream", Body::Bytes(Vec::new()));
        // Each attempt asks again, since the last may have lost only its answer.
        retrying(&self.settings, job, || {
            // The answer to HEAD explains no refusal, so leave that to the next request.
            if self.send_unchecked(&ask, job)?.status == 200 {
                return Ok(());
            }
            let place = self.send(&begin, job)?.location()?;
            let place = place.with_query(&[("digest", &digest.to_string())])?;
            let upload = Request::new(Method::PUT, place);
            let upload = upload.body("application/octet-stream", body.clone());
            self.send(&upload, job).map(drop)
        })
    }

    pub(crate) fn put_manifest(&self, manifest: &[u8], job: &Job) -> Result<()> {
        let path = format!("manifests/{}", self.reference.version());
        let request = self.request(Method::PUT, &path)?;
        let request = request.body(OCI_MANIFEST, Body::Bytes(manifest.to_vec()));
        retrying(&self.settings, job, || self.send(&request, job).map(drop))
    }

    fn request(&self, method: Method, path: &str) -> Result<Request> {
        let url = format!("{}/{path}", self.reference.repository);
        Ok(Request::new(method, self.root.join(&url)?))
    }

    /// Makes one attempt at a request, and fails unless the answer is a success.
    fn send(&self, request: &Request, job: &Job) -> Result<Response> {
        match self.send_unchecked(request, job)? {
            response if response.is_success() => Ok(response),
            response => Err(self.auth.refusal(response, job)),
        }
    }

    /// Logs in if the registry asks for that, as it does at first and when a token has expired.
    fn send_unchecked(&self, request: &Request, job: &Job) -> Result<Response> {
        let send = || {
            let mut request = request.clone();
            // An upload's address is the registry's choice, and may be another host's.
            if request.url.same_origin(&self.root) {
                request.authorization = self.auth.header();
            }
            self.client.send(request, job)
        };
        let response = send()?;
        // A host that was redirected to has no say in where credentials go.
        let is_challenge = response.status == 401 && response.url.same_origin(&self.root);
        if is_challenge && self.auth.answer(&response, &self.client, job)? {
            return send();
        }
        Ok(response)
    }
}
