//! What `keiki serve` and `keiki gateway` share: where clients come in, and the process around that.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::notice;

pub(crate) const FIRST_TENANT: &str = "default";

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// The address and the port to listen on
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:7483")]
    pub(crate) listen: SocketAddr,
    /// Serve TLS with this chain of certificates, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// And this key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The tenant whose keys may read the host's figures, as /metrics and a gateway do
    #[arg(long, value_name = "TENANT", default_value = FIRST_TENANT)]
    pub(crate) operator: String,
}

impl Args {
    pub(crate) fn tls(&self) -> Option<(PathBuf, PathBuf)> {
        self.tls_cert.clone().zip(self.tls_key.clone())
    }

    /// Readies the process to serve. Returns what tells the user that it does.
    pub(crate) fn open(&self, listener: &TcpListener) -> Result<impl FnOnce() + use<>> {
        let mut descriptors = getrlimit(Resource::Nofile);
        descriptors.current = descriptors.maximum;
        setrlimit(Resource::Nofile, descriptors).context("cannot raise the limit on open files")?;
        tracing_subscriber::fmt()
            .json()
            .flatten_event(true)
            .with_writer(io::stderr)
            .init();
        let (secure, address) = (self.tls().map_or("", |_| "s"), listener.local_addr()?);
        Ok(move || notice(format_args!("serving at http{secure}://{address}")))
    }
}
