//! The files that a command's options name.
//!
//! The emulated host sees this machine's files but not its pipes or descriptors, such as a shell's
//! `<(...)`. What is read from those is carried into it in the environment.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;

const MAX_FILE_BYTES: u64 = 32 << 20;
/// In base64 this is within Linux's limit on one variable.
const PIECE_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct Files {
    /// How many have been read.
    count: usize,
    carried: Vec<(OsString, OsString)>,
}

impl Files {
    pub(crate) fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        self.count += 1;
        let count = self.count;
        let name = |piece: usize| OsString::from(format!("KEIKI_CARRIED_{count}_{piece}"));
        if keiki_emulator::is_inside() && env::var_os(name(0)).is_some() {
            let pieces = (1..).map_while(|piece| env::var_os(name(piece)));
            let pieces: Result<Vec<_>, _> =
                pieces.map(|text| BASE64.decode(text.as_bytes())).collect();
            return Ok(pieces?.concat());
        }

        let bytes = keiki_text::read_bounded(path, MAX_FILE_BYTES)
            .with_context(|| format!("cannot read {path:?}"))?;
        if !path.is_file()
            || ["/dev/fd", "/dev/stdin", "/proc"]
                .iter()
                .any(|it| path.starts_with(it))
        {
            // An empty first piece says that the file is carried, even if it is empty.
            for (piece, bytes) in std::iter::once(&[][..])
                .chain(bytes.chunks(PIECE_BYTES))
                .enumerate()
            {
                (self.carried).push((name(piece), OsString::from_vec(BASE64.encode(bytes).into())));
            }
        }
        Ok(bytes)
    }

    /// The variables that carry what the emulated host cannot read for itself.
    pub(crate) fn into_carried(self) -> Vec<(OsString, OsString)> {
        self.carried
    }
}
