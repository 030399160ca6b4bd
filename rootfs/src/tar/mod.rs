//! Layers as tar archives: POSIX's ustar and pax formats, GNU's additions, and OCI's whiteouts.
//!
//! The `tar` crate reads a long name or a PAX header of any size into memory, and knows nothing of
//! PAX's sparse files. These archives are hostile, so the format is read here.

mod acl;
mod decompress;
mod header;
mod pax;
mod read;
mod sparse;
mod write;

use std::io::Read;

use keiki_toolchain::Job;

use crate::layer::LayerWriter;
use crate::{LayerId, Result, Store};

/// Before a name, says that it is deleted.
pub(crate) const WHITEOUT: &[u8] = b".wh.";
/// In a directory, says that all that the layers below have there is deleted.
const OPAQUE: &[u8] = b".wh..wh..opq";

/// How an archive shows that it is whole.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    /// By two blocks of zeros.
    Marked,
    /// The caller knows, so it may stop after any entry.
    Vouched,
}

impl Store {
    /// Makes a layer of a tar archive, plain or compressed with gzip, zstd, xz or bzip2.
    ///
    /// Nothing is kept until `tar` has been read to its very end, so a reader that checks a digest
    /// can fail there. Importing a layer that is in the store mends it if it is damaged.
    pub fn import(&self, tar: &mut dyn Read, job: &Job<'_>) -> Result<LayerId> {
        self.import_ending(tar, Ending::Marked, job)
    }

    /// As [`import`](Self::import), for a reader that checks a digest and so cannot be cut short.
    /// The archive may then lack its end marker, as those of some image builders do.
    pub fn import_verified(&self, tar: &mut dyn Read, job: &Job<'_>) -> Result<LayerId> {
        self.import_ending(tar, Ending::Vouched, job)
    }

    fn import_ending(&self, tar: &mut dyn Read, ending: Ending, job: &Job<'_>) -> Result<LayerId> {
        job.step("importing a layer");
        let mut layer = LayerWriter::new(self, job)?;
        decompress::with_plain(tar, self.limits(), job, |plain| {
            read::unpack(plain, ending, &mut layer)
        })?;
        layer.commit()
    }
}
