//! Running this same command again in the emulated host.

use std::env;
use std::ffi::OsString;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use keiki_emulator::{Choice, Clock, Command, Emulator, Outside, Placement, choose, shell_status};
use keiki_sandbox::{Gap, Home, Machine};

use crate::signals::Signals;
use crate::terminal::Raw;
use crate::{notice, progress};

/// What the emulated host needs for itself, its page cache and a workspace's changes.
const SPARE_BYTES: u64 = 3 << 30;
/// Set for a keiki in the emulated host whose ports the one outside has bound.
const BOUND_VARIABLE: &str = "KEIKI_CARRIED_PORTS";

// For the commands that start guests.
#[derive(Clone, Copy, clap::Args)]
#[group(skip)]
pub(crate) struct Flag {
    /// Where guests run: auto, kvm or emulated
    #[arg(
        long = "host",
        value_name = "HOST",
        env = "KEIKI_HOST",
        default_value_t,
        display_order = 100
    )]
    pub(crate) choice: Choice,
}

/// What the command needs inside.
pub(crate) struct Needs<'a> {
    pub(crate) home: &'a Home,
    pub(crate) machine: &'a Machine,
    /// The directories to write in, apart from the home.
    pub(crate) writable: Vec<PathBuf>,
    pub(crate) env: Vec<(OsString, OsString)>,
    pub(crate) emulation: Emulation,
    /// Whether it reads standard input, and whether it needs each key of a terminal as it is typed.
    pub(crate) stdin: bool,
    pub(crate) is_raw: bool,
    pub(crate) listeners: Vec<Arc<TcpListener>>,
    pub(crate) outside: Option<Outside>,
}

impl<'a> Needs<'a> {
    pub(crate) fn new(home: &'a Home, machine: &'a Machine) -> Self {
        Self {
            home,
            machine,
            writable: Vec::new(),
            env: Vec::new(),
            emulation: Emulation::default(),
            stdin: false,
            is_raw: false,
            listeners: Vec::new(),
            outside: None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Emulation {
    pub(crate) clock: Clock,
    pub(crate) fast_strings: bool,
    /// By default, enough for one machine.
    pub(crate) memory_bytes: Option<u64>,
}

/// What others will trust to hold their code does not fall back to the emulated host unasked.
pub(crate) fn choose_to_serve(choice: Choice) -> Result<Placement> {
    match choose(choice)? {
        Placement::Emulate { because: Some(kvm) } => {
            bail!(
                "{kvm}; --host emulated serves all the same, slowly and with no security boundary"
            )
        }
        placement => Ok(placement),
    }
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
    let Emulation {
        clock,
        fast_strings,
        memory_bytes,
    } = needs.emulation;
    command.args = env::args_os().skip(1).collect();
    command.env.extend(needs.env);
    // A benchmark starts services inside, which must bind their own.
    if !needs.listeners.is_empty() {
        command.env.push((BOUND_VARIABLE.into(), "1".into()));
    }
    command.env.retain(|(name, _)| name != "KEIKI_HOME");
    command
        .env
        .push(("KEIKI_HOME".into(), needs.home.path().into()));
    // The large parts of a home may have been moved to another disk.
    let moved = [needs.home.cache(), needs.home.warm()]
        .into_iter()
        .filter(|it| it.is_symlink());
    command.writable = needs.writable;
    command.writable.push(needs.home.path().into());
    command
        .writable
        .extend(moved.filter_map(|it| it.canonicalize().ok()));
    command.memory_mib =
        (memory_bytes.unwrap_or(needs.machine.memory_bytes.saturating_add(SPARE_BYTES)) >> 20)
            .try_into()?;
    (command.clock, command.fast_strings) = (clock, fast_strings);
    (command.stdin, command.listeners) = (needs.stdin, needs.listeners);
    command.outside = needs.outside;
    let _raw = needs.is_raw.then(Raw::enter);
    Ok(Some(shell_status(emulator.run(&command)?)))
}

/// Whether a keiki outside has run this command so far already, and bound its ports.
pub(crate) fn has_carried_ports() -> bool {
    keiki_emulator::is_inside() && env::var_os(BOUND_VARIABLE).is_some()
}

pub(crate) fn warn_of(gaps: &[Gap]) {
    for Gap {
        layer, reason, fix, ..
    } in gaps
    {
        notice(format_args!(
            "warning: the jail goes without {layer}: {reason}; to mend it, {fix}"
        ));
    }
}

/// The name of the host for JSON.
pub(crate) fn name(placement: &Placement) -> &'static str {
    match *placement == Placement::Here && !keiki_emulator::is_inside() {
        true => "kvm",
        false => "emulated",
    }
}
