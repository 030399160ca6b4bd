//! Finds what a copy's source names, inside the context and nowhere else.
//!
//! A link that a source names or passes through is followed, if it stays inside. One in a copied
//! directory is copied as a link. So every path that is listed is free of links.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::archive;
use super::files::{Content, Entry, Root, Source, Stamp};
use super::ignore::{Ignore, Verdict, names_within};
use super::mode::PERMISSIONS;
use crate::error::Problem;
use crate::instruction::Style;
use crate::limits::{Budget, CONTEXT_DEPTH};
use crate::pattern::{Dialect, Pattern};
use crate::text::{self, quoted, quoted_path};

pub(crate) struct Context {
    root: Arc<Root>,
    ignore: Ignore,
    entries: Budget,
    bytes: Budget,
    matching: Budget,
}

/// What a path in the context comes to.
enum Found {
    Source(Source),
    Ignored,
    Missing,
}

impl Context {
    pub(crate) fn open(path: &Path, own_ignore_file: Option<&Path>) -> Result<Self, Problem> {
        let path = fs::canonicalize(path).map_err(Problem::reading(path))?;
        let directory = File::open(&path).map_err(Problem::reading(&path))?;
        let shared = path.join(".dockerignore");
        // A link to nowhere is an error: without its rules, secrets could be copied.
        let mut candidates = own_ignore_file.into_iter().chain([shared.as_path()]);
        let ignore = match candidates.find(|file| file.symlink_metadata().is_ok()) {
            Some(file) => {
                let bytes = text::read(file).map_err(Problem::reading(file))?;
                let rules = text::decode(file, &bytes).and_then(|text| Ignore::parse(file, &text));
                rules.map_err(Problem::Elsewhere)?
            }
            None => Ignore::default(),
        };
        let fix = "list what the image does not need in .dockerignore";
        Ok(Self {
            root: Arc::new(Root { path, directory }),
            ignore,
            entries: Budget::entries(fix),
            bytes: Budget::bytes(fix),
            matching: Budget::matching(),
        })
    }

    pub(crate) fn select(&self, source: &str, style: Style) -> Result<Vec<Source>, Problem> {
        let names = self.names(source, style)?;
        let as_written = PathBuf::from_iter(&names);
        let wild = names.iter().any(|name| has_wildcard(name))
            && !(style == Style::Keiki && self.root.path.join(&as_written).exists());
        let paths = if wild {
            self.matches(&names)?
        } else {
            vec![as_written]
        };
        let mut sources = Vec::new();
        let mut ignored = false;
        for path in paths {
            match self.find(&path, style)? {
                Found::Source(source) => sources.push(source),
                Found::Ignored => ignored = true,
                Found::Missing => {}
            }
        }
        if !sources.is_empty() || (wild && style != Style::Keiki) {
            return Ok(sources);
        }
        let (source, context) = (quoted(source), quoted_path(&self.root.path));
        Err(Problem::Mistake(if ignored {
            format!("{source} is left out by .dockerignore; remove its rule, or add one with a !")
        } else {
            format!("there is no {source} to copy in {context}; give a path from that directory")
        }))
    }

    /// The names that lead from the context to a source.
    fn names<'a>(&self, source: &'a str, style: Style) -> Result<Vec<&'a str>, String> {
        if source.is_empty() {
            return Err("a source is empty; name a file, or write . for the whole context".into());
        }
        if source.contains("://") || (source.starts_with("git@") && source.contains(':')) {
            // Not quoted, since a variable may have put a token in it.
            return Err("a source is a URL; download it into the context, and copy that".into());
        }
        let inside = match style {
            Style::Keiki if source.starts_with('/') => Path::new(source)
                .strip_prefix(&self.root.path)
                .ok()
                .and_then(Path::to_str),
            _ => Some(source),
        };
        inside
            .and_then(names_within)
            .ok_or_else(|| self.outside(Path::new(source)))
    }

    fn outside(&self, path: &Path) -> String {
        format!(
            "{} leads out of the context, {}; move the files inside, or use a context that holds them",
            quoted_path(path),
            quoted_path(&self.root.path)
        )
    }

    fn judge(&self, path: &Path) -> Result<Verdict, String> {
        self.entries.spend(1)?;
        self.ignore.judge(path, &self.matching)
    }

    /// The path without links, or `None` if nothing is there.
    fn resolve(&self, path: &Path) -> Result<Option<PathBuf>, Problem> {
        let full = self.root.path.join(path);
        match fs::canonicalize(&full) {
            Ok(real) => match real.strip_prefix(&self.root.path) {
                Ok(inside) => Ok(Some(inside.into())),
                Err(_) => Err(self.outside(path).into()),
            },
            Err(e) if matches!(e.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Ok(None)
            }
            Err(error) => Err(Problem::Read(full, error)),
        }
    }

    /// A directory's names in order, so that the result does not depend on the file system.
    fn list(&self, directory: &Path) -> Result<Vec<OsString>, Problem> {
        let full = self.root.path.join(directory);
        let mut names = Vec::new();
        for entry in fs::read_dir(&full).map_err(Problem::reading(&full))? {
            self.entries.spend(1)?;
            names.push(entry.map_err(Problem::reading(&full))?.file_name());
        }
        names.sort();
        Ok(names)
    }

    /// The paths that `names` may stand for, some of which have wildcards.
    fn matches(&self, names: &[&str]) -> Result<Vec<PathBuf>, Problem> {
        let mut paths = vec![PathBuf::new()];
        for name in names {
            if !has_wildcard(name) {
                self.entries.spend(paths.len() as u64)?;
                paths.iter_mut().for_each(|path| path.push(name));
                continue;
            }
            let pattern = Pattern::new(name, Dialect::Name)?;
            for parent in std::mem::take(&mut paths) {
                if self.judge(&parent)? == Verdict::Ignored {
                    continue;
                }
                let real = self
                    .resolve(&parent)?
                    .filter(|it| self.root.path.join(it).is_dir());
                for name in real
                    .map(|real| self.list(&real))
                    .transpose()?
                    .unwrap_or_default()
                {
                    if pattern.covers(&name.to_string_lossy(), &self.matching)? {
                        paths.push(parent.join(name));
                    }
                }
            }
        }
        Ok(paths)
    }

    fn find(&self, named: &Path, style: Style) -> Result<Found, Problem> {
        let mut verdict = self.judge(named)?;
        let full = self.root.path.join(named);
        if verdict == Verdict::Ignored || (verdict == Verdict::Partly && full.is_symlink()) {
            return Ok(if full.symlink_metadata().is_ok() {
                Found::Ignored
            } else {
                Found::Missing
            });
        }
        let Some(path) = self.resolve(named)? else {
            return Ok(Found::Missing);
        };
        if path != named {
            verdict = self.judge(&path)?;
        }
        let root = self.root.clone();
        if full.is_dir() && verdict != Verdict::Ignored {
            let mut entries = Vec::new();
            self.walk(&path, 1, &mut entries)?;
            if verdict == Verdict::Kept || !entries.is_empty() {
                return Ok(Found::Source(Source::Directory {
                    root,
                    path,
                    entries,
                }));
            }
        }
        if verdict != Verdict::Kept {
            return Ok(Found::Ignored);
        }
        let Some(
            entry @ Entry {
                content: Content::File(stamp),
                ..
            },
        ) = self.entry(path)?
        else {
            let named = quoted_path(named);
            return Err(format!("{named} is neither a file nor a directory; leave it out").into());
        };
        self.bytes.spend(stamp.size)?;
        let unpack = style == Style::DockerUnpacking
            && archive::is_archive(root.open(&entry.path, stamp)?, named)?;
        let name = named.file_name().unwrap_or_default().into();
        Ok(Found::Source(if unpack {
            Source::Archive {
                root,
                path: entry.path,
                stamp,
            }
        } else {
            Source::File { root, name, entry }
        }))
    }

    /// Appends what is in a directory, each directory before its own content.
    fn walk(&self, directory: &Path, depth: usize, out: &mut Vec<Entry>) -> Result<(), Problem> {
        if depth > CONTEXT_DEPTH {
            let start = quoted(&directory.to_string_lossy());
            return Err(
                format!("{start} is over {CONTEXT_DEPTH} directories deep; ignore it").into(),
            );
        }
        for name in self.list(directory)? {
            let path = directory.join(name);
            let verdict = self.ignore.judge(&path, &self.matching)?;
            if verdict == Verdict::Ignored {
                continue;
            }
            let Some(entry) = self.entry(path.clone())? else {
                continue;
            };
            match (&entry.content, verdict) {
                (Content::Directory, _) => {
                    let before = out.len();
                    out.push(entry);
                    match self.walk(&path, depth + 1, out) {
                        // Such as a database's files, which were ignored for being unreadable.
                        Err(Problem::Read(failed, error))
                            if verdict == Verdict::Partly
                                && error.kind() == ErrorKind::PermissionDenied
                                && failed == self.root.path.join(&path) => {}
                        result => result?,
                    }
                    if verdict == Verdict::Partly && out.len() == before + 1 {
                        out.pop();
                    }
                }
                (Content::File(stamp), Verdict::Kept) => {
                    self.bytes.spend(stamp.size)?;
                    out.push(entry);
                }
                (_, Verdict::Kept) => out.push(entry),
                _ => {}
            }
        }
        Ok(())
    }

    /// `None` for a socket, a pipe or a device, which mean nothing in another machine.
    fn entry(&self, path: PathBuf) -> Result<Option<Entry>, Problem> {
        let full = self.root.path.join(&path);
        let metadata = full.symlink_metadata().map_err(Problem::reading(&full))?;
        let content = if metadata.is_dir() {
            Content::Directory
        } else if metadata.is_file() {
            Content::File(Stamp::of(&metadata))
        } else if metadata.is_symlink() {
            Content::Link(full.read_link().map_err(Problem::reading(&full))?)
        } else {
            return Ok(None);
        };
        let mtime = metadata.mtime().try_into().unwrap_or_default();
        Ok(Some(Entry {
            path,
            content,
            mode: metadata.mode() & PERMISSIONS,
            mtime,
        }))
    }
}

fn has_wildcard(name: &str) -> bool {
    name.contains(['*', '?', '['])
}
