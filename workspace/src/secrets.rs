//! Deciding what the guest may see of one of the host's files.
//!
//! The decision goes by the file's path on the host, which nothing in the layer can alter. So a
//! file is as masked after the guest has moved or linked it as before.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use keiki_masks::{MAX_FILE_BYTES, MAX_INDEX_BYTES, Masks, Rule, is_staged};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use crate::attributes::{Attributes, Time};
use crate::data::Source;
use crate::descriptors::Access;
use crate::host::{Directory, Host, Status};
use crate::paths::{HostPath, PathTable};

/// Memory for the report, and as much again for the guest's own secret files.
const TABLE_BYTES: usize = 1 << 20;
/// Memory for the verdicts on files that have not changed since.
const CACHE_BYTES: usize = 8 << 20;

/// A secret file or directory that the guest has come across.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Masked {
    /// The index of the mount that it is in, or `None` for the workspace.
    pub mount: Option<usize>,
    /// Its path on the host, from the root of that directory.
    pub path: Vec<u8>,
    /// What the guest got.
    pub treatment: Treatment,
}

/// What a guest gets of a secret file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Treatment {
    /// The file, with stand-ins for its secret values.
    Masked,
    /// Nothing: the name does not exist.
    Hidden,
    /// The file as it is, since git's history shows that anyway.
    Tracked,
}

impl std::fmt::Display for Treatment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Masked => "masked",
            Self::Hidden => "hidden",
            Self::Tracked => "tracked",
        })
    }
}

/// In order of severity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Verdict {
    Plain,
    /// A secret's name, on bytes that are tracked or hold no secret. It is these that are served,
    /// since the host's file may gain a secret at any time.
    Cleared(Arc<[u8]>),
    Masked(Arc<[u8]>),
    Hidden,
}

impl Verdict {
    pub(crate) fn withholds(&self) -> bool {
        matches!(self, Self::Masked(_) | Self::Hidden)
    }
}

/// Tells whether a file's bytes have changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub(crate) size: u64,
    pub(crate) modified: Time,
}

impl Stamp {
    pub(crate) fn of(attributes: &Attributes) -> Self {
        Self {
            size: attributes.size,
            modified: attributes.modified,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Secrets {
    pub(crate) masks: Masks,
    pub(crate) report: PathTable<Treatment>,
    /// The files with a secret's name that the guest wrote in `write-through`, as it left them.
    pub(crate) own: PathTable<Stamp>,
    verdicts: BTreeMap<HostPath, (Attributes, Verdict)>,
    verdict_bytes: usize,
}

impl Secrets {
    pub(crate) fn new() -> Self {
        Self {
            masks: Masks::none(),
            report: PathTable::new(TABLE_BYTES),
            own: PathTable::new(TABLE_BYTES),
            verdicts: BTreeMap::new(),
            verdict_bytes: 0,
        }
    }

    pub(crate) fn rule(&self, path: &HostPath, is_directory: bool) -> Option<Rule> {
        self.masks.rule(&path.names(), is_directory)
    }

    /// Judges what the host has at `path`, which is in `directory`.
    pub(crate) fn judge(
        &mut self,
        host: &Host,
        directory: &Directory,
        path: HostPath,
        status: &Status,
    ) -> Result<Verdict> {
        let attributes = Attributes {
            accessed: Time::default(),
            ..status.attributes
        };
        let format = match self.rule(&path, attributes.kind.is_dir()) {
            Some(Rule::Hide) => return Ok(self.hide(path)),
            Some(Rule::Mask(format)) if attributes.kind.is_file() => format,
            _ => return Ok(Verdict::Plain),
        };
        if self.own.get(&path) == Some(Stamp::of(&attributes)) {
            return Ok(Verdict::Plain);
        }
        if let Some((judged, verdict)) = self.verdicts.get(&path)
            && *judged == attributes
        {
            return Ok(verdict.clone());
        }
        let name = path.names().last().copied().unwrap_or_default();
        // One byte beyond the limit is enough to have the file replaced whole.
        let Some(content) = read(directory, name, status, MAX_FILE_BYTES + 1)? else {
            return Ok(self.hide(path));
        };
        let stand_in = format.mask(&content);
        let bytes = path.bytes.len() + content.len().max(stand_in.len());
        let verdict = if stand_in == content {
            Verdict::Cleared(content.into())
        } else if is_tracked(host, &path, &content) {
            self.report.insert(path.clone(), Treatment::Tracked);
            Verdict::Cleared(content.into())
        } else {
            self.report.insert(path.clone(), Treatment::Masked);
            Verdict::Masked(stand_in.into())
        };
        if self.verdict_bytes >= CACHE_BYTES {
            self.verdicts.clear();
            self.verdict_bytes = 0;
        }
        self.verdict_bytes += bytes + size_of::<(HostPath, Attributes, Verdict)>();
        self.verdicts.insert(path, (attributes, verdict.clone()));
        Ok(verdict)
    }

    fn hide(&mut self, path: HostPath) -> Verdict {
        self.report.insert(path, Treatment::Hidden);
        Verdict::Hidden
    }
}

/// Whether the nearest repository around `path` has `content` for it in the host's index.
fn is_tracked(host: &Host, path: &HostPath, content: &[u8]) -> bool {
    let names = path.names();
    let ask = || -> Result<bool> {
        for depth in (0..names.len()).rev() {
            let (above, below) = names.split_at(depth);
            if host.find(&host.directory(above)?, b".git")?.is_none() {
                continue;
            }
            if below.first() == Some(&b".git".as_slice()) {
                break;
            }
            let repository = host.directory(&[above, &[b".git"]].concat())?;
            let status = host.find(&repository, b"index")?.ok_or(Errno::NOENT)?;
            if status.attributes.size > MAX_INDEX_BYTES as u64 {
                break;
            }
            let index = read(&repository, b"index", &status, MAX_INDEX_BYTES)?;
            return Ok(index.is_some_and(|it| is_staged(&it, &below.join(&b'/'), content)));
        }
        Ok(false)
    };
    ask().unwrap_or(false)
}

/// The first `max_bytes` of a regular file, unless it may not be read.
fn read(
    directory: &Directory,
    name: &[u8],
    status: &Status,
    max_bytes: usize,
) -> Result<Option<Vec<u8>>> {
    let size = status.attributes.size.min(max_bytes as u64);
    if !status.attributes.kind.is_file() {
        return Ok(None);
    }
    let file = match status.open(directory, name, Access::Read) {
        Err(Errno::ACCESS) => return Ok(None),
        other => Source::File(Arc::new(other?)),
    };
    let mut bytes = vec![0; size as usize];
    // A file that has shrunk meanwhile is to be looked up again.
    let whole = file.into_reader(size).read_exact(&mut bytes);
    whole.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::STALE))?;
    Ok(Some(bytes))
}
