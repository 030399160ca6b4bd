//! The JSON that describes a machine, in the API's bodies and in `--config-file`.

mod cpu;
mod devices;
mod limits;
mod machine;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, Error, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use self::cpu::Cpu;
pub(crate) use self::devices::*;
pub(crate) use self::limits::{RateLimiter, TokenBucket};
pub(crate) use self::machine::*;
use crate::error::{Context, Result};

/// The most that is read of a file that a user writes.
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A whole machine: a configuration file, and the answer to `GET /vm/config`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(crate) struct Config {
    pub(crate) boot_source: BootSource,
    #[serde(deserialize_with = "null_as_default")]
    pub(crate) machine_config: Machine,
    pub(crate) drives: Vec<Drive>,
    pub(crate) pmem: Vec<Pmem>,
    pub(crate) network_interfaces: Vec<Interface>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) fs: Vec<Share>,
    pub(crate) vsock: Option<Vsock>,
    pub(crate) entropy: Option<Entropy>,
    pub(crate) balloon: Option<Balloon>,
    pub(crate) mmds_config: Option<Mmds>,

    // Only a file has the rest.
    /// A [`Cpu`], or the path of one.
    pub(crate) cpu_config: Option<Value>,
    pub(crate) logger: Option<Logger>,
    pub(crate) metrics: Option<Metrics>,
    #[serde(skip_serializing)]
    pub(crate) serial: Option<Serial>,
    pub(crate) memory_hotplug: Option<Value>,
    #[serde(flatten, skip_serializing)]
    pub(crate) unknown: BTreeMap<String, IgnoredAny>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Logger {
    pub(crate) log_path: Option<PathBuf>,
    pub(crate) level: Option<String>,
    pub(crate) show_level: Option<bool>,
    pub(crate) show_log_origin: Option<bool>,
    pub(crate) module: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Metrics {
    pub(crate) metrics_path: PathBuf,
}

fn null_as_default<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> std::result::Result<Machine, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

/// Reads JSON as editors save it: with or without a byte order mark.
pub(crate) fn parse<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    if matches!(
        bytes,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, ..] | [_, 0, ..]
    ) {
        return Err(Error::custom("it is UTF-16 or UTF-32; save it as UTF-8"));
    }
    let text = str::from_utf8(bytes)
        .map_err(|error| Error::custom(format!("it is not UTF-8: {error}")))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
}

pub(crate) fn read_bounded(path: &Path, limit: u64) -> Result<Vec<u8>> {
    keiki_text::read_bounded(path, limit).cannot_at("read", path)
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse(&read_bounded(path, MAX_FILE_BYTES)?).cannot_at("read", path)
}
