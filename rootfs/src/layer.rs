//! A layer on disk: the directory `layers/ID`, with the files `data` and `index`.
//!
//! `data` is a [piece](crate::piece) that holds each regular file's contents, from a page's start.
//! `index` is [`MAGIC`], the [entries](crate::entry) in postcard's encoding, and the length and
//! digest of `data`. The layer's id is the SHA-256 of `index`, and so covers both.
//!
//! Entries and contents stay in their archive's order, repeats included. So an import streams
//! both files and keeps no table, and exporting and importing again gives the same id.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use keiki_toolchain::{IoContext, Job};
use sha2::{Digest, Sha256};

use crate::entry::{Change, Content, Entry};
use crate::id::Sum;
use crate::limits::Budget;
use crate::piece::{self, CHUNK_BYTES, PAGE, Piece, PieceWriter, Seal};
use crate::store::Staging;
use crate::{Error, LayerId, Result, Store};

pub(crate) const DATA: &str = "data";
const INDEX: &str = "index";

/// Ends in the format's version.
const MAGIC: &[u8; 16] = b"keiki layer v001";
const TRAILER_BYTES: usize = size_of::<u64>() + size_of::<Sum>();

/// A layer that has been found sound, without its entries having been read.
pub(crate) struct Layer {
    pub(crate) id: LayerId,
    pub(crate) data: Piece,
    index_path: PathBuf,
    index: File,
}

impl Layer {
    pub(crate) fn open(store: &Store, id: &LayerId) -> Result<Self> {
        let directory = store.layer_directory(id);
        if !directory.try_exists().cannot("open", &directory)? {
            return Err(Error::UnknownLayer(id.clone()));
        }
        let index_path = directory.join(INDEX);
        let index = piece::open_stamped(&index_path, None, |mut file| {
            let mut hasher = digest_io::IoWrapper(Sha256::new());
            io::copy(&mut file, &mut hasher)?;
            Ok(Sum::from(hasher.0.finalize()) == id.0)
        })?;
        let Ok(Some(seal)) = read_seal(&index) else {
            return Err(Error::Damaged { path: index_path });
        };
        Ok(Self {
            id: id.clone(),
            data: Piece::open(directory.join(DATA), seal)?,
            index_path,
            index,
        })
    }

    pub(crate) fn entries(&self) -> Result<Vec<Entry>> {
        let path = &self.index_path;
        let damaged = || Error::Damaged { path: path.clone() };
        let mut bytes = vec![0; self.index.metadata().cannot("read", path)?.len() as usize];
        (self.index.read_exact_at(&mut bytes, 0)).cannot("read", path)?;
        if Sum::from(Sha256::digest(&bytes)) != self.id.0 {
            // Without its stamp it fails to open as well, and so the next import replaces it.
            let _ = self.index.set_modified(std::time::SystemTime::now());
            return Err(damaged());
        }
        let body = MAGIC.len()..bytes.len().saturating_sub(TRAILER_BYTES);
        let (mut rest, mut entries) = (bytes.get(body).ok_or_else(damaged)?, Vec::new());
        while !rest.is_empty() {
            let entry;
            (entry, rest) = postcard::take_from_bytes(rest).map_err(|_| damaged())?;
            entries.push(entry);
        }
        Ok(entries)
    }
}

fn read_seal(index: &File) -> io::Result<Option<Seal>> {
    let (mut magic, mut bytes, mut sum) = ([0; MAGIC.len()], [0; 8], Sum::default());
    let trailer = (index.metadata()?.len()).saturating_sub(TRAILER_BYTES as u64);
    index.read_exact_at(&mut magic, 0)?;
    index.read_exact_at(&mut bytes, trailer)?;
    index.read_exact_at(&mut sum, trailer + bytes.len() as u64)?;
    let bytes = u64::from_le_bytes(bytes);
    Ok((magic == *MAGIC).then_some(Seal { bytes, sum }))
}

/// A layer in the making. Dropping it leaves nothing.
pub(crate) struct LayerWriter<'a> {
    store: &'a Store,
    job: &'a Job<'a>,
    pub(crate) budget: Budget,
    pub(crate) data: PieceWriter,
    index: BufWriter<File>,
    hasher: Sha256,
    buffer: Vec<u8>,
    staging: Staging,
}

impl<'a> LayerWriter<'a> {
    pub(crate) fn new(store: &'a Store, job: &'a Job<'a>) -> Result<Self> {
        job.check()?;
        let staging = store.stage()?;
        let index = staging.path().join(INDEX);
        let mut writer = Self {
            store,
            job,
            budget: Budget::new("the layer", store.limits()),
            data: PieceWriter::create(staging.path().join(DATA))?,
            index: BufWriter::new(File::create_new(&index).cannot("create", &index)?),
            hasher: Sha256::new(),
            buffer: vec![0; CHUNK_BYTES],
            staging,
        };
        writer.record(MAGIC)?;
        Ok(writer)
    }

    /// The content of the next entry, if that is a regular file.
    pub(crate) fn next_file(&self, size: u64) -> Content {
        let offset = self.data.position().next_multiple_of(PAGE);
        Content::File { offset, size }
    }

    /// Adds an entry, if the limits allow. All of a regular file's contents must follow.
    pub(crate) fn add(&mut self, entry: &Entry) -> Result<()> {
        self.job.check()?;
        entry.check()?;
        self.budget.spend_entry(entry.table_bytes())?;
        if let Change::Add(_, Content::File { size, .. }) = entry.change {
            let pages = size.checked_next_multiple_of(PAGE);
            self.budget.spend_bytes(pages.unwrap_or(u64::MAX))?;
            self.data.end_page()?;
        }
        let encoded = postcard::to_stdvec(entry).map_err(io::Error::other);
        self.record(&encoded.cannot("write to", self.staging.path())?)
    }

    /// Adds `size` bytes of contents, from a function that fills each buffer that it is given.
    pub(crate) fn copy(
        &mut self,
        size: u64,
        mut fill: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        for done in (0..size).step_by(CHUNK_BYTES) {
            self.job.check()?;
            let chunk = piece::start_of(&mut self.buffer, size - done);
            fill(chunk)?;
            self.data.write(chunk)?;
        }
        Ok(())
    }

    fn record(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        Ok((self.index.write_all(bytes)).cannot("write to", self.staging.path())?)
    }

    pub(crate) fn commit(mut self) -> Result<LayerId> {
        let seal = self.data.finish()?;
        let trailer = [&seal.bytes.to_le_bytes()[..], &seal.sum].concat();
        (self.index.write_all(&trailer))
            .and_then(|()| self.index.flush())
            .and_then(|()| piece::stamp(self.index.get_ref()))
            .cannot("write to", self.staging.path())?;
        let id = LayerId(self.hasher.chain_update(trailer).finalize().into());
        self.job.check()?;
        let is_sound = || Layer::open(self.store, &id).is_ok();
        (self.staging).commit(&self.store.layer_directory(&id), &[DATA, INDEX], is_sound)?;
        Ok(id)
    }
}
