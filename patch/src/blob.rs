//! Reading one version of a file, checked against its stated size and against earlier reads.

use std::io::{self, Read};

use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

use crate::limits::{TEXT_BYTES, TEXT_LINES};
use crate::{Error, Kind, Side, Trees};

const CHUNK_BYTES: u64 = 256 << 10;
const CONFIG_BYTES: u64 = 64 << 10;

/// The hash by which a repository names its objects. Git checks it for binary hunks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ObjectFormat {
    Sha1,
    Sha256,
}

impl ObjectFormat {
    /// SHA-1, unless the host's `.git/config` says otherwise.
    pub(crate) fn of(trees: &mut dyn Trees) -> Self {
        // A directory whose `.git` cannot be read still gets a patch.
        let config = read_start(trees, Side::Before, b".git/config", CONFIG_BYTES);
        let config = config.unwrap_or_default().to_ascii_lowercase();
        let sha256 = String::from_utf8_lossy(&config).lines().any(|line| {
            let setting = line.split(['#', ';']).next().unwrap_or(line);
            setting.replace([' ', '\t', '"'], "") == "objectformat=sha256"
        });
        if sha256 { Self::Sha256 } else { Self::Sha1 }
    }
}

/// What the first read of a file found.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Blob {
    pub(crate) kind: Kind,
    pub(crate) size: u64,
    /// Git's name for the content.
    pub(crate) id: Box<[u8]>,
    /// Whether it has no NUL, and is small enough to compare by lines.
    pub(crate) text: bool,
}

/// The trees, with each failure tied to a path.
pub(crate) struct Reader<'a> {
    pub(crate) trees: &'a mut dyn Trees,
    pub(crate) format: ObjectFormat,
}

/// Takes a file piece by piece.
type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

impl Reader<'_> {
    pub(crate) fn size(&mut self, side: Side, path: &[u8]) -> Result<u64, Error> {
        Ok(self.open(side, path)?.0)
    }

    /// Reads a file for the first time.
    pub(crate) fn scan(
        &mut self,
        side: Side,
        path: &[u8],
        kind: Kind,
        size: u64,
    ) -> Result<Blob, Error> {
        let (mut text, mut lines) = (size <= TEXT_BYTES, 0);
        let id = self.hash(side, path, size, &mut |chunk| {
            if text {
                lines += chunk.iter().filter(|&&byte| byte == b'\n').count() as u64;
                text = lines <= TEXT_LINES && !chunk.contains(&0);
            }
            Ok(())
        })?;
        Ok(Blob {
            kind,
            size,
            id,
            text,
        })
    }

    /// Reads a file again, and fails at its end unless it is still `blob`.
    pub(crate) fn stream(
        &mut self,
        side: Side,
        path: &[u8],
        blob: &Blob,
        sink: Sink,
    ) -> Result<(), Error> {
        if self.hash(side, path, blob.size, sink)? == blob.id {
            Ok(())
        } else {
            Err(unstable(path))
        }
    }

    /// The whole of a file that is known to be small.
    pub(crate) fn load(&mut self, side: Side, path: &[u8], blob: &Blob) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.stream(side, path, blob, &mut |chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })?;
        Ok(bytes)
    }

    fn open(&mut self, side: Side, path: &[u8]) -> Result<(u64, Box<dyn Read + '_>), Error> {
        let file = self.trees.read(side, path).map_err(unreadable(path))?;
        file.ok_or_else(|| unstable(path))
    }

    fn hash(&mut self, side: Side, path: &[u8], size: u64, sink: Sink) -> Result<Box<[u8]>, Error> {
        let mut hasher: Box<dyn DynDigest> = match self.format {
            ObjectFormat::Sha1 => Box::new(Sha1::default()),
            ObjectFormat::Sha256 => Box::new(Sha256::default()),
        };
        hasher.update(format!("blob {size}\0").as_bytes());
        let (_, mut file) = self.open(side, path)?;
        let mut chunk = Vec::with_capacity(size.min(CHUNK_BYTES) as usize + 1);
        let mut left = size;
        loop {
            chunk.clear();
            let read = file.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk);
            let length = read.map_err(unreadable(path))? as u64;
            if length != left.min(CHUNK_BYTES) {
                return Err(unstable(path));
            }
            hasher.update(&chunk);
            sink(&chunk)?;
            if length < CHUNK_BYTES {
                return Ok(hasher.finalize());
            }
            left -= length;
        }
    }
}

/// Up to `limit` bytes of a file; none if it is missing.
pub(crate) fn read_start(
    trees: &mut dyn Trees,
    side: Side,
    path: &[u8],
    limit: u64,
) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    if let Some((_, file)) = trees.read(side, path).map_err(unreadable(path))? {
        file.take(limit)
            .read_to_end(&mut bytes)
            .map_err(unreadable(path))?;
    }
    Ok(bytes)
}

fn unreadable(path: &[u8]) -> impl Fn(io::Error) -> Error {
    |source| Error::Read {
        path: path.to_vec(),
        source,
    }
}

fn unstable(path: &[u8]) -> Error {
    Error::Unstable {
        path: path.to_vec(),
    }
}
