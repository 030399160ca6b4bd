//! Follows the changes to `--policy` while a job runs.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keiki_emulator::{Errand, run_errand};
use keiki_sandbox::Sandbox;

use crate::network::{self, Values};
use crate::notice;
use crate::trail::Trail;

const INTERVAL: Duration = Duration::from_millis(200);
/// Enough to tell that a file is over a policy's limit.
const MAX_BYTES: u64 = 8 << 20;

pub(super) struct PolicyFile<'a> {
    args: &'a network::Args,
    path: &'a Path,
    values: Values,
    /// What the sandbox goes by or has refused, and what the file held at the last look.
    taken: Vec<u8>,
    seen: Vec<u8>,
    pub(super) next_look: Instant,
}

impl<'a> PolicyFile<'a> {
    /// A pipe has been read once and for all.
    pub(super) fn follow(
        args: &'a network::Args,
        bytes: Option<Vec<u8>>,
        values: Values,
    ) -> Option<Self> {
        let (path, taken) = args
            .policy
            .as_deref()
            .filter(|it| it.is_file())
            .zip(bytes)?;
        Some(Self {
            args,
            path,
            values,
            seen: taken.clone(),
            taken,
            next_look: Instant::now() + INTERVAL,
        })
    }

    /// A change counts once it has been seen twice, so that a half-saved file cuts no connection.
    pub(super) fn look(&mut self, sandbox: &mut Sandbox, trail: &Trail) {
        if Instant::now() < self.next_look {
            return;
        }
        let bytes = self.read();
        self.next_look = Instant::now() + INTERVAL;
        let Ok(bytes) = bytes else { return };
        if std::mem::replace(&mut self.seen, bytes) != self.seen || self.seen == self.taken {
            return;
        }
        self.taken.clone_from(&self.seen);
        let policy = self.args.policy(Some(&self.taken), None, &self.values);
        match policy.and_then(|it| Ok(sandbox.set_policy(it)?)) {
            Ok(()) => {
                trail.note_policy(sandbox);
                notice(format_args!(
                    "the network now follows the new {:?}",
                    self.path
                ));
            }
            Err(error) => notice(format_args!("kept the network as it was: {error:#}")),
        }
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        if keiki_emulator::has_outside() {
            return Ok(run_errand(&Errand::Read(self.path.into()))?.0);
        }
        let mut bytes = Vec::new();
        File::open(self.path)?
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// A guest that writes through must not be able to widen its own policy, or to rewrite its log.
pub(crate) fn check_out_of_reach<'a>(
    files: impl IntoIterator<Item = &'a PathBuf>,
    workspace: &Path,
) -> Result<()> {
    let workspace = workspace.canonicalize()?;
    for path in files {
        // A link or a directory on the way could be swapped as well.
        let whole = std::path::absolute(path)?;
        let mut steps = whole.ancestors().flat_map(Path::canonicalize);
        ensure!(
            !steps.any(|it| it.starts_with(&workspace)),
            "the guest could change {path:?} through its workspace; keep that file elsewhere"
        );
    }
    Ok(())
}
