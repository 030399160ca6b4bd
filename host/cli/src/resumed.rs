//! Resuming a snapshot for a moment, as `keiki file` and `keiki process` do.

use std::fs::{self, File};

use anyhow::{Context, Result};
use keiki_emulator::choose;
use keiki_sandbox::{Home, Options, Sandbox, Snapshot, WorkspaceMode};

use crate::host::{self, Needs};
use crate::signals::Signals;
use crate::trail::Trail;

#[derive(clap::Args)]
pub(crate) struct Saved {
    /// The snapshot's name
    snapshot: String,
    /// Resume it even if files that its guest had read have changed since
    #[arg(long)]
    accept_changes: bool,
    /// write-through, if it was saved in that mode
    #[arg(long, value_name = "MODE", default_value_t, hide_default_value = true)]
    workspace_mode: WorkspaceMode,
    #[command(flatten)]
    host: host::Flag,
}

/// What the work does.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Looks,
    Changes,
    ChangesByInput,
}

impl Saved {
    /// Does `work` in a copy of the snapshot. If that succeeds in changing something, the copy takes
    /// the snapshot's place.
    pub(crate) fn resume(
        &self,
        effect: Effect,
        signals: &Signals,
        work: impl FnOnce(&mut Sandbox, &Trail) -> Result<()>,
    ) -> Result<u8> {
        let (home, name) = (Home::from_env()?, &self.snapshot);
        let description = Snapshot::describe(&home, name)?;
        let _turn = (effect != Effect::Looks)
            .then(|| wait_for_turn(&home, name))
            .transpose()?;
        let writes_through = self.workspace_mode == WorkspaceMode::WriteThrough;
        let needs = Needs {
            stdin: effect == Effect::ChangesByInput,
            writable: description
                .workspace
                .clone()
                .into_iter()
                .filter(|_| writes_through)
                .collect(),
            ..Needs::new(&home, &description.machine)
        };
        if let Some(status) = host::delegate(&choose(self.host.choice)?, needs, signals)? {
            return Ok(status);
        }
        let (snapshot, mut options) = (Snapshot::named(&home, name)?, Options::default());
        host::warn_of(snapshot.jail_gaps());
        (options.accept_changes, options.workspace_mode) =
            (self.accept_changes, self.workspace_mode);
        let trail = Trail::open(&home)?;
        options.network.observer = Some(trail.observer(None));
        let mut sandbox = crate::run::spawn(&snapshot, &options)?;
        trail.note_start(&sandbox, name, Some(&description), &options);
        work(&mut sandbox, &trail)?;
        if effect != Effect::Looks && signals.status().is_none() {
            (sandbox.save_as(name))
                .with_context(|| format!("cannot save the snapshot {name:?}"))?;
            trail.note_save(name);
        }
        Ok(signals.status().unwrap_or(0))
    }
}

/// Of two changes at once, the later save would lose the other.
fn wait_for_turn(home: &Home, name: &str) -> Result<File> {
    let directory = home.path().join("locks");
    let file = fs::create_dir_all(&directory).and_then(|()| File::create(directory.join(name)));
    let locked = file.and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot take a lock in {directory:?}"))
}
