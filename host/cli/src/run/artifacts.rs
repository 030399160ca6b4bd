//! `--artifacts`: a cell's results as files. keiki names them, and replaces none that is there.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use keiki_sandbox::CellResult;
use rustix::fs::{AtFlags, Mode, OFlags, openat, statat};

use crate::notice;

const MAX_FILES: usize = 10_000;
const MAX_BYTES: usize = 1 << 30;
const PLAIN: (&str, &str) = ("text/plain", "txt");
/// Media types, and their files' extensions.
const RICH: [(&str, &str); 10] = [
    ("image/png", "png"),
    ("image/jpeg", "jpg"),
    ("image/gif", "gif"),
    ("image/webp", "webp"),
    ("image/svg+xml", "svg"),
    ("application/pdf", "pdf"),
    ("text/html", "html"),
    ("text/markdown", "md"),
    ("text/latex", "tex"),
    ("application/json", "json"),
];

#[derive(Default)]
pub(super) struct Artifacts {
    /// Held open, since a guest that writes through could put a link in its place.
    directory: Option<(PathBuf, File)>,
    pub(super) saved: Vec<PathBuf>,
    number: u32,
    bytes: usize,
    /// Whether something has gone unsaved: a picture with no directory, or else beyond a limit.
    has_lost: bool,
}

impl Artifacts {
    pub(super) fn new(directory: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let made =
                fs::create_dir_all(path).and_then(|()| tempfile::NamedTempFile::new_in(path));
            let opened = made.and_then(|_| File::open(path));
            anyhow::Ok((
                path.into(),
                opened.with_context(|| format!("cannot write in {path:?}"))?,
            ))
        };
        Ok(Self {
            directory: directory.map(open).transpose()?,
            ..Self::default()
        })
    }

    /// Saves each rich form of a result, or its text if it has none.
    pub(super) fn save(&mut self, result: &CellResult) -> io::Result<()> {
        let Some((path, directory)) = &self.directory else {
            let mut pictures = RICH.iter().filter(|it| it.0.starts_with("image/"));
            self.has_lost |= pictures.any(|it| result.bytes(it.0).is_some());
            return Ok(());
        };
        let form = |(media_type, extension)| Some((extension, result.bytes(media_type)?));
        let mut forms = Vec::from_iter(RICH.into_iter().filter_map(form));
        if forms.is_empty() {
            forms.extend(form(PLAIN));
        }
        let name = |number, extension| format!("result-{number}.{extension}");
        let exists = |name: String| statat(directory, name, AtFlags::SYMLINK_NOFOLLOW).is_ok();
        let is_taken = |number| (RICH.iter().chain([&PLAIN])).any(|it| exists(name(number, it.1)));
        self.number = (self.number + 1..)
            .find(|it| !is_taken(*it))
            .unwrap_or_default();
        for (extension, bytes) in forms {
            self.bytes += bytes.len();
            self.has_lost |= self.bytes > MAX_BYTES || self.saved.len() == MAX_FILES;
            if !self.has_lost {
                let name = name(self.number, extension);
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                File::from(openat(directory, &name, flags, Mode::from_raw_mode(0o666))?)
                    .write_all(&bytes)?;
                self.saved.push(path.join(name));
            }
        }
        Ok(())
    }

    pub(super) fn tell(&self, is_json: bool) {
        if !is_json {
            self.saved
                .iter()
                .for_each(|path| notice(format_args!("saved {}", path.display())));
        }
        match (self.has_lost, &self.directory) {
            (true, Some(_)) => notice(format_args!(
                "saved no more results, since a run may have {MAX_FILES} files and {} GiB of them",
                MAX_BYTES >> 30
            )),
            (true, None) if !is_json => {
                notice("the code showed a picture; --artifacts DIR keeps it")
            }
            _ => {}
        }
    }
}
