//! A process's handle on the log, which goes from segment to segment.

use std::fs::File;
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use serde::Serialize;

use crate::record::{Link, Own, unix_ms};
use crate::writer::Writer;
use crate::{Error, OWN_KIND, Result, Scope, retention};

/// One writer of a log. Dropping it closes its segment.
#[derive(Debug)]
pub struct Log {
    directory: PathBuf,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    writer: Writer,
    /// The end of the segment that was this writer's before.
    left: Option<Link>,
}

impl Log {
    /// Starts a segment in `directory`, which is created if it is missing.
    pub fn open(directory: &Path) -> Result<Self> {
        let mut writer = Writer::claim(directory)?;
        writer.begin(directory, None)?;
        Ok(Self {
            directory: directory.into(),
            state: Mutex::new(State { writer, left: None }),
        })
    }

    /// Adds a record, which survives this process but, until [`Self::sync`], not its host's crash.
    pub fn append(&self, scope: Scope<'_>, kind: &str, details: &impl Serialize) -> Result<()> {
        if kind == OWN_KIND {
            return Err(Error::Invalid(format!("the kind {kind:?} is reserved")));
        }
        let details = serde_json::to_value(details).map_err(|it| Error::Invalid(it.to_string()))?;
        self.ready()?.writer.append(scope, kind, &details)
    }

    /// Waits until this writer's records are on the disk. Appends go on meanwhile.
    pub fn sync(&self) -> Result<()> {
        let (file, path) = {
            let writer = &self.lock().writer;
            (writer.file.clone(), writer.path.clone())
        };
        file.sync_data().map_err(Error::file("sync", &path))
    }

    /// Removes the oldest segments, up to the first that has a record from `time` or later or may
    /// still be written. Returns how many.
    pub fn retain_since(&self, time: SystemTime) -> Result<u64> {
        let own = self.ready()?.writer.number;
        let Some(expired) = retention::expired(&self.directory, own, time)? else {
            return Ok(0);
        };
        // The record is durable first, so that no crash leaves a removal unexplained.
        let path = {
            let writer = &mut self.ready()?.writer;
            writer.note(&Own::Pruned {
                first: *expired.start(),
                last: *expired.end(),
                before_unix_ms: unix_ms(time),
            })?;
            writer.path.clone()
        };
        self.sync()?;
        for directory in path.ancestors().skip(1).take(2) {
            // Not every share can sync a directory.
            let _ = File::open(directory).and_then(|it| it.sync_all());
        }
        retention::remove(&self.directory, *expired.end())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Locks a segment that is open and has room. After a failure, the next call takes up the work.
    fn ready(&self) -> Result<MutexGuard<'_, State>> {
        let mut guard = self.lock();
        let State { writer, left } = &mut *guard;
        if writer.is_spent() {
            // `sync` knows only the current segment. Retention may have removed an idle one.
            if writer.path.exists() {
                (writer.file.sync_data()).map_err(Error::file("sync", &writer.path))?;
            }
            let mut spent = mem::replace(writer, Writer::claim(&self.directory)?);
            *left = spent.close();
        }
        writer.begin(&self.directory, left.as_ref())?;
        Ok(guard)
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.lock().writer.close();
    }
}
