//! What each route means.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config::{self, Named};
use crate::error::{Context, Fault, Result, refuse};
use crate::http::Request;
use crate::metrics::Timed;
use crate::snapshot;

pub(crate) enum Action {
    Query(Query),
    PutMetadata(Value),
    PatchMetadata(Value),
    /// These three are for before there is a machine.
    Set(Setting),
    Start,
    Load(snapshot::Load),
    /// This is for after.
    Change(Change),
}

pub(crate) enum Query {
    Instance,
    Version,
    Config,
    Machine,
    Balloon,
    BalloonStatistics,
    Metadata,
}

pub(crate) enum Setting {
    Logger(config::Logger),
    Metrics(config::Metrics),
    Serial(config::Serial),
    Cpu(config::Cpu),
    Machine(config::MachineChange),
    BootSource(config::BootSource),
    Drive(config::Drive),
    Pmem(config::Pmem),
    Interface(config::Interface),
    Share(config::Share),
    Vsock(config::Vsock),
    Entropy(config::Entropy),
    Balloon(config::Balloon),
    Mmds(config::Mmds),
}

pub(crate) enum Change {
    Pause,
    Resume,
    CtrlAltDel,
    FlushMetrics,
    Snapshot(snapshot::Create),
    Drive(config::DriveChange),
    Pmem(config::PmemChange),
    Interface(config::InterfaceChange),
    BalloonSize(u32),
    BalloonInterval(u16),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ActionBody {
    action_type: ActionType,
}

#[derive(Deserialize)]
enum ActionType {
    FlushMetrics,
    InstanceStart,
    SendCtrlAltDel,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VmBody {
    state: VmState,
}

#[derive(Deserialize)]
enum VmState {
    Paused,
    Resumed,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonSize {
    amount_mib: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BalloonInterval {
    stats_polling_interval_s: u16,
}

fn segments(path: &str) -> Vec<&str> {
    path.trim_start_matches('/').split_terminator('/').collect()
}

/// The name under which the metrics count requests for `path`.
pub(super) fn resource(path: &str) -> &str {
    match segments(path).first().copied().unwrap_or("instance_info") {
        "boot-source" => "boot_source",
        "cpu-config" => "cpu_cfg",
        "drives" => "drive",
        "hotplug" => "hotplug_memory",
        "machine-config" => "machine_cfg",
        "network-interfaces" => "network",
        "version" => "vmm_version",
        same => same,
    }
}

pub(super) fn parse(request: &Request) -> Result<Action> {
    let Request {
        method, path, body, ..
    } = request;
    let segments = segments(path);
    let action = match (method.as_str(), segments.as_slice()) {
        (_, ["hotplug", "memory"]) => return Err(Fault::Unsupported("memory hot-plug")),
        (_, ["balloon", "hinting", ..]) => {
            return Err(Fault::Unsupported(
                "free page hinting; use free_page_reporting",
            ));
        }
        ("DELETE", ["drives" | "pmem" | "network-interfaces", _]) => {
            return Err(Fault::Unsupported("PCI, which removing a device needs"));
        }
        ("GET", _) if !body.is_empty() => refuse!("a GET request cannot have a body"),
        ("PUT" | "PATCH", _) if body.is_empty() => refuse!("a {method} request needs a body"),
        ("GET", route) => get(route).map(Action::Query),
        ("PUT", route) => put(route, body)?,
        ("PATCH", route) => patch(route, body)?,
        _ => None,
    };
    action.ok_or_else(|| Fault::Refused(format!("there is no route {method} {path:?}")))
}

fn get(route: &[&str]) -> Option<Query> {
    Some(match route {
        [] => Query::Instance,
        ["version"] => Query::Version,
        ["vm", "config"] => Query::Config,
        ["machine-config"] => Query::Machine,
        ["balloon"] => Query::Balloon,
        ["balloon", "statistics"] => Query::BalloonStatistics,
        ["mmds"] => Query::Metadata,
        _ => return None,
    })
}

fn put(route: &[&str], body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(match route {
        ["actions"] => match read::<ActionBody>(body)?.action_type {
            ActionType::InstanceStart => Action::Start,
            ActionType::FlushMetrics => Action::Change(Change::FlushMetrics),
            ActionType::SendCtrlAltDel => Action::Change(Change::CtrlAltDel),
        },
        ["snapshot", "create"] => Action::Change(Change::Snapshot(read(body)?)),
        ["snapshot", "load"] => Action::Load(read(body)?),
        ["mmds"] => Action::PutMetadata(read(body)?),
        setting => Action::Set(match setting {
            ["logger"] => Setting::Logger(read(body)?),
            ["metrics"] => Setting::Metrics(read(body)?),
            ["serial"] => Setting::Serial(read(body)?),
            ["cpu-config"] => Setting::Cpu(read(body)?),
            ["machine-config"] => Setting::Machine(read::<config::Machine>(body)?.into()),
            ["boot-source"] => Setting::BootSource(read(body)?),
            ["drives", id] => Setting::Drive(read_named(id, body)?),
            ["pmem", id] => Setting::Pmem(read_named(id, body)?),
            ["network-interfaces", id] => Setting::Interface(read_named(id, body)?),
            ["fs", id] => Setting::Share(read_named(id, body)?),
            ["vsock"] => Setting::Vsock(read(body)?),
            ["entropy"] => Setting::Entropy(read(body)?),
            ["balloon"] => Setting::Balloon(read(body)?),
            ["mmds", "config"] => Setting::Mmds(read(body)?),
            _ => return Ok(None),
        }),
    }))
}

fn patch(route: &[&str], body: &[u8]) -> Result<Option<Action>> {
    Ok(Some(match route {
        ["mmds"] => Action::PatchMetadata(read(body)?),
        ["machine-config"] => match read(body)? {
            nothing if nothing == config::MachineChange::default() => {
                refuse!("the body names nothing to change")
            }
            change => Action::Set(Setting::Machine(change)),
        },
        change => Action::Change(match change {
            ["vm"] => match read::<VmBody>(body)?.state {
                VmState::Paused => Change::Pause,
                VmState::Resumed => Change::Resume,
            },
            ["drives", id] => Change::Drive(read_named(id, body)?),
            ["pmem", id] => Change::Pmem(read_named(id, body)?),
            ["network-interfaces", id] => Change::Interface(read_named(id, body)?),
            ["balloon"] => Change::BalloonSize(read::<BalloonSize>(body)?.amount_mib),
            ["balloon", "statistics"] => {
                Change::BalloonInterval(read::<BalloonInterval>(body)?.stats_polling_interval_s)
            }
            _ => return Ok(None),
        }),
    }))
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    config::parse(body).cannot("read the request's body")
}

/// The body for a route that ends in `id`.
fn read_named<T: DeserializeOwned + Named>(id: &str, body: &[u8]) -> Result<T> {
    if id.is_empty() || !id.chars().all(|c| c == '_' || c.is_alphanumeric()) {
        refuse!("{id:?} is no id: use letters, digits and underscores");
    }
    let named: T = read(body)?;
    if named.id() != id {
        refuse!(
            "the path has the id {id:?}, and the body has {:?}",
            named.id()
        );
    }
    Ok(named)
}

impl Action {
    /// What it uses that Firecracker has deprecated.
    pub(super) fn deprecation(&self) -> Option<&'static str> {
        match self {
            Self::Set(Setting::Machine(it)) if it.cpu_template.is_some() => {
                Some("The field cpu_template")
            }
            Self::Set(Setting::Vsock(it)) if it.vsock_id.is_some() => Some("The field vsock_id"),
            Self::Set(Setting::Mmds(it)) if it.version == config::MmdsVersion::V1 => {
                Some("MMDS V1")
            }
            Self::Load(it) if it.mem_file_path.is_some() => Some("The field mem_file_path"),
            Self::Load(it) if it.enable_diff_snapshots => Some("The field enable_diff_snapshots"),
            _ => None,
        }
    }

    pub(super) fn timed(&self) -> Option<Timed> {
        Some(match self {
            Self::Change(Change::Snapshot(it)) if it.is_full() => Timed::FullSnapshot,
            Self::Change(Change::Snapshot(_)) => Timed::DiffSnapshot,
            Self::Change(Change::Pause) => Timed::Pause,
            Self::Change(Change::Resume) => Timed::Resume,
            Self::Load(_) => Timed::Load,
            _ => return None,
        })
    }
}
