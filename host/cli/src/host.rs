//! Running this same command again in the emulated host.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use keiki_emulator::{Command, Emulator, Placement, shell_status};
use keiki_sandbox::{Home, Machine};

use crate::signals::Signals;
use crate::{notice, progress};

/// What the emulated host needs for itself, its page cache and a workspace's changes.
const SPARE_MIB: u64 = 3072;

/// What the command needs inside.
pub(crate) struct Needs<'a> {
    pub(crate) home: &'a Home,
    pub(crate) machine: &'a Machine,
    /// A directory to write in, apart from the home.
    pub(crate) writable: Option<PathBuf>,
    pub(crate) env: Vec<(OsString, OsString)>,
}

/// Runs the command in the emulated host if that is where it belongs, and returns its status.
pub(crate) fn delegate(
    placement: &Placement,
    needs: Needs<'_>,
    signals: &Signals,
) -> Result<Option<u8>> {
    let Placement::Emulate { because } = placement else {
        return Ok(None);
    };
    // What can be refused here is refused without the wait for a boot.
    needs.machine.check()?;
    if let Some(kvm) = because {
        notice(format_args!("using the slow emulated host, because {kvm}"));
    }
    let emulator = progress::watch(signals, |build| {
        Emulator::prepare(&needs.home.cache(), build)
    })?;
    let mut command =
        Command::new(env::current_exe().context("cannot find keiki's own executable")?);
    command.args = env::args_os().skip(1).collect();
    command.env.extend(needs.env);
    command.env.retain(|(name, _)| name != "KEIKI_HOME");
    command
        .env
        .push(("KEIKI_HOME".into(), needs.home.path().into()));
    command.writable = needs
        .writable
        .into_iter()
        .chain([needs.home.path().into()])
        .collect();
    command.memory_mib = ((needs.machine.memory_bytes >> 20) + SPARE_MIB).try_into()?;
    Ok(Some(shell_status(emulator.run(&command)?)))
}

/// The name of the host for JSON.
pub(crate) fn name(placement: &Placement) -> &'static str {
    match *placement == Placement::Here && !keiki_emulator::is_inside() {
        true => "kvm",
        false => "emulated",
    }
}
