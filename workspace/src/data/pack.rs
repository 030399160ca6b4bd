//! A pack: many data files in one immutable file.
//!
//! All numbers are 64-bit and little-endian.
//!
//! | Part | Holds |
//! |---|---|
//! | Header | The magic, the version, the number of files, and where the index starts |
//! | Data | Every run of data, with nothing between them, in the order of the index |
//! | Index | For each file, by ascending id: its id, size and number of runs, then each run's offset and length |

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, FileType};

use super::{DataId, Footprint, Piece, Source};
use crate::Error;
use crate::descriptors::File;

/// The most packs that one server reads from.
pub const MAX_PACKS: usize = 8;

const MAGIC: u64 = u64::from_le_bytes(*b"keikipak");
const VERSION: u64 = 1;
const HEADER_BYTES: u64 = 32;
/// The most files and runs, together, in one index.
const MAX_INDEX_ITEMS: u64 = 1 << 24;

/// A run of data: where it is in its file, and where in the pack.
#[derive(Clone, Copy, Debug)]
struct Run {
    offset: u64,
    len: u64,
    position: u64,
}

/// One file in a pack.
#[derive(Clone, Debug)]
pub(crate) struct Packed {
    pack: File,
    size: u64,
    runs: Arc<[Run]>,
}

impl Packed {
    pub(super) fn piece(&self, offset: u64) -> Piece<'_> {
        match self.run_from(offset) {
            _ if offset >= self.size => Piece::End,
            None => Piece::Zeros(self.size - offset),
            Some(run) if offset < run.offset => Piece::Zeros(run.offset - offset),
            Some(run) => Piece::File {
                file: self.pack.as_fd(),
                position: run.position + (offset - run.offset),
                len: run.len - (offset - run.offset),
            },
        }
    }

    pub(super) fn next_data(&self, offset: u64) -> Option<Range<u64>> {
        self.run_from(offset)
            .map(|run| run.offset.max(offset)..run.offset + run.len)
    }

    pub(super) fn footprint(&self) -> Footprint {
        Footprint {
            size: self.size,
            allocated: self.runs.iter().map(|run| run.len).sum(),
        }
    }

    /// The first run that ends after `offset`.
    fn run_from(&self, offset: u64) -> Option<&Run> {
        let before = self.runs.partition_point(|it| it.offset + it.len <= offset);
        self.runs.get(before)
    }
}

/// A pack's index, checked against the size of the pack.
#[derive(Debug)]
pub(super) struct Index(pub(super) BTreeMap<DataId, Packed>);

impl Index {
    pub(super) fn load(pack: &File) -> Result<Self, Error> {
        let stat = fs::statat(pack, c"", AtFlags::EMPTY_PATH).map_err(Error::data)?;
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(Error::PackDamaged("it is not a regular file"));
        }
        let [magic, version, files, start] = numbers(&mut At(pack.as_fd(), 0))?;
        if magic != MAGIC {
            return Err(Error::PackDamaged("it is not a pack"));
        }
        if version != VERSION {
            return Err(Error::PackVersion {
                found: version,
                supported: VERSION,
            });
        }
        ensure((HEADER_BYTES..=stat.st_size.cast_unsigned()).contains(&start))?;

        let mut reader = BufReader::new(At(pack.as_fd(), start));
        let (mut index, mut position, mut items) = (BTreeMap::new(), HEADER_BYTES, files);
        for _ in 0..files {
            let [id, size, count] = numbers(&mut reader)?;
            items = items.saturating_add(count);
            let ascends = index
                .last_key_value()
                .is_none_or(|(&it, _)| it < DataId(id));
            ensure(ascends && items <= MAX_INDEX_ITEMS && i64::try_from(size).is_ok())?;
            let (mut runs, mut end) = (Vec::new(), 0);
            for _ in 0..count {
                let [offset, len] = numbers(&mut reader)?;
                ensure((end..size).contains(&offset))?;
                ensure((1..=(size - offset).min(start - position)).contains(&len))?;
                runs.push(Run {
                    offset,
                    len,
                    position,
                });
                (end, position) = (offset + len, position + len);
            }
            let (pack, runs) = (pack.clone(), runs.into());
            index.insert(DataId(id), Packed { pack, size, runs });
        }
        ensure(position == start)?;
        Ok(Self(index))
    }
}

/// Writes a pack, whose files must be added by ascending id.
pub(super) struct Builder<'a> {
    output: &'a std::fs::File,
    index: Vec<u64>,
    files: u64,
    items: u64,
    position: u64,
}

impl<'a> Builder<'a> {
    pub(super) fn new(output: &'a std::fs::File) -> Self {
        Self {
            output,
            index: Vec::new(),
            files: 0,
            items: 0,
            position: HEADER_BYTES,
        }
    }

    pub(super) fn add(&mut self, id: DataId, size: u64, source: &Source) -> Result<(), Error> {
        self.files += 1;
        self.count_item()?;
        let (mut runs, mut offset) = (Vec::new(), 0);
        while let Some(run) = source.next_data(offset).map_err(Error::data)?
            && run.start < size
        {
            self.count_item()?;
            offset = run.end.min(size);
            let len = offset - run.start;
            let copied = source.copy_run(run.start..offset, self.output.as_fd(), self.position);
            if copied.map_err(Error::data)? != len {
                return Err(Error::DataMissing(id.0));
            }
            self.position += len;
            runs.push([run.start, len]);
        }
        self.index.extend([id.0, size, runs.len() as u64]);
        self.index.extend(runs.as_flattened());
        Ok(())
    }

    pub(super) fn finish(self) -> Result<(), Error> {
        let header = [MAGIC, VERSION, self.files, self.position];
        for (numbers, position) in [(self.index.as_slice(), self.position), (&header, 0)] {
            let bytes: Vec<_> = numbers.iter().flat_map(|it| it.to_le_bytes()).collect();
            (self.output.write_all_at(&bytes, position)).map_err(Error::Data)?;
        }
        Ok(())
    }

    fn count_item(&mut self) -> Result<(), Error> {
        self.items += 1;
        if self.items > MAX_INDEX_ITEMS {
            return Err(Error::data(rustix::io::Errno::FBIG));
        }
        Ok(())
    }
}

/// Reads on from a position without moving the file's own, which other processes share.
struct At<'a>(BorrowedFd<'a>, u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = rustix::io::pread(self.0, buffer, self.1)?;
        self.1 += read as u64;
        Ok(read)
    }
}

fn numbers<const N: usize>(reader: &mut impl Read) -> Result<[u64; N], Error> {
    let mut numbers = [[0; size_of::<u64>()]; N];
    match reader.read_exact(numbers.as_flattened_mut()) {
        Ok(()) => Ok(numbers.map(u64::from_le_bytes)),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(Error::PackDamaged("it is cut short"))
        }
        Err(error) => Err(Error::Data(error)),
    }
}

fn ensure(is_sound: bool) -> Result<(), Error> {
    (is_sound.then_some(())).ok_or(Error::PackDamaged("its index does not fit its data"))
}
