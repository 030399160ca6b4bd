//! Blobs by digest, whether they are in a registry or in files.

use std::io::Read;

use keiki_toolchain::Job;

use crate::digest::Digest;
use crate::error::Result;
use crate::local::Files;
use crate::manifest::{Descriptor, Kind};
use crate::registry::Registry;
use crate::stream::Verified;

pub(crate) type Reader<'a> = Box<dyn Read + Send + 'a>;

pub(crate) enum Store {
    Registry(Box<Registry>),
    Files(Files),
}

impl Store {
    /// A blob's bytes, which nothing has verified yet.
    pub(crate) fn blob<'a>(
        &'a self,
        digest: &Digest,
        bytes: u64,
        job: &Job<'a>,
    ) -> Result<Reader<'a>> {
        Ok(match self {
            Self::Registry(registry) => Box::new(registry.blob(digest, bytes, job)?),
            Self::Files(files) => {
                let span = files.get(&format!("blobs/{digest}").replace(':', "/"))?;
                if span.bytes != bytes {
                    return Err(digest.wrong_size(bytes));
                }
                Box::new(span)
            }
        })
    }

    /// A verified manifest or index.
    pub(crate) fn manifest(&self, entry: &Descriptor, job: &Job) -> Result<Vec<u8>> {
        let Self::Registry(registry) = self else {
            return self.document(Kind::MANIFEST, entry, job);
        };
        let digest = Digest::parse(&entry.digest)?;
        let (_, manifest) = registry.manifest(&entry.digest, job)?;
        if manifest.len() as u64 != entry.size {
            return Err(digest.wrong_size(entry.size));
        }
        digest.verify(&manifest)?;
        Ok(manifest)
    }

    /// A verified blob that is small enough to hold.
    pub(crate) fn document(&self, kind: Kind, entry: &Descriptor, job: &Job) -> Result<Vec<u8>> {
        kind.check(entry.size)?;
        let digest = Digest::parse(&entry.digest)?;
        let blob = self.blob(&digest, entry.size, job)?;
        let mut content = Vec::new();
        Verified::new(blob, &digest, Some(entry.size)).read_to_end(&mut content)?;
        Ok(content)
    }
}
