//! A scratch disk, which is a [`Stack`] as RAM is, with blocks the size of pages.
//!
//! A monitor writes to one more file on top of the stack. That never becomes a layer itself, since
//! the monitor could go on writing to it: its blocks are copied while they hold still.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::part::Span;
use crate::{Error, Extent, Layer, PAGE_SIZE, PageSet, Part, Result, Stack, byte_range};

/// A disk as a running machine has it.
#[derive(Clone, Debug)]
pub struct LiveDisk<'a> {
    beneath: &'a Stack,
    top: &'a File,
    changes: Layer,
}

impl Stack {
    /// The disk whose image is the sparse `file`, to which nobody can write any more.
    pub fn of_image(file: File) -> io::Result<Self> {
        let (mut data, mut position) = (PageSet::default(), 0);
        loop {
            let start = match seek(&file, SeekFrom::Data(position)) {
                Err(Errno::NXIO) => break,
                start => start?,
            };
            position = seek(&file, SeekFrom::Hole(start))?;
            let pages = start as usize / PAGE_SIZE..position as usize / PAGE_SIZE;
            // What is not a hole may be a huge page that is nearly all zeros.
            Span(vec![byte_range(&pages)]).read_chunks(&file, |offset, chunk| {
                let numbered = (offset as usize / PAGE_SIZE..).zip(chunk.chunks(PAGE_SIZE));
                for (page, _) in numbered.filter(|(_, bytes)| *bytes != [0; PAGE_SIZE]) {
                    data.push(page..page + 1);
                }
                Ok(())
            })?;
        }
        let mut stack = Self::zeroed(file.metadata()?.len() as usize / PAGE_SIZE);
        let zero = PageSet::default();
        stack.map.layers.push(Layer { data, zero });
        stack.parts.push(Part::unnamed(file));
        Ok(stack)
    }
}

impl<'a> LiveDisk<'a> {
    /// The disk that has `changes` from the layers `beneath`, with their data in `top`. The changes
    /// are a monitor's word, and are refused unless they are sound.
    pub fn new(beneath: &'a Stack, top: &'a File, changes: Layer) -> Result<Self> {
        (changes.check(beneath.map.pages)).map_err(|it| Error::damaged(Path::new("disk"), it))?;
        Ok(Self {
            beneath,
            top,
            changes,
        })
    }

    /// The layers that a snapshot keeps, and whether it needs one of its own as well. One that is to
    /// be `stored` keeps only layers that are.
    pub fn foundation(&self, stored: bool) -> (Stack, bool) {
        let are_usable = !stored || self.beneath.parts.iter().all(Part::is_stored);
        match are_usable && self.changes == Layer::default() {
            true => (self.beneath.clone(), false),
            false => (self.beneath.foundation(stored).0, true),
        }
    }

    /// Copies to the empty `file` all in which the disk differs from its `foundation`.
    pub fn write_layer(&self, foundation: &Stack, file: &File) -> io::Result<Layer> {
        let mut map = self.beneath.map.clone();
        map.layers.push(self.changes.clone());
        let files = Vec::from_iter(self.beneath.files().chain([self.top]));
        let mut extents = map.extents();
        extents.retain(|it| it.layer >= foundation.parts.len());
        for Extent { layer, pages } in &extents {
            let from = files.get(*layer).ok_or(io::ErrorKind::NotFound)?;
            Span(vec![byte_range(pages)]).copy(from, file)?;
        }
        Ok(Layer {
            data: extents.into_iter().map(|it| it.pages).collect(),
            zero: foundation.map.filled().difference(&map.filled()),
        })
    }
}
