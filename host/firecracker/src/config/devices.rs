//! The devices.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use keiki_vmm::standalone::BalloonSpec;
use serde::{Deserialize, Serialize};

use super::{RateLimiter, TokenBucket};

pub(crate) const PAGES_PER_MIB: u32 = 256;

/// One of several devices of a kind, or a change to one.
pub(crate) trait Named {
    fn id(&self) -> &str;
}

macro_rules! named {
    ($($kind:ty: $field:ident),*) => {$(
        impl Named for $kind {
            fn id(&self) -> &str {
                &self.$field
            }
        }
    )*};
}
named!(Drive: drive_id, DriveChange: drive_id, Pmem: id, PmemChange: id, Interface: iface_id, InterfaceChange: iface_id, Share: fs_id);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum CacheType {
    #[default]
    Unsafe,
    Writeback,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum IoEngine {
    #[default]
    Sync,
    Async,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Drive {
    pub(crate) drive_id: String,
    pub(crate) partuuid: Option<String>,
    pub(crate) is_root_device: bool,
    #[serde(default)]
    pub(crate) cache_type: CacheType,
    pub(crate) is_read_only: Option<bool>,
    pub(crate) path_on_host: Option<PathBuf>,
    pub(crate) rate_limiter: Option<RateLimiter>,
    pub(crate) io_engine: Option<IoEngine>,
    pub(crate) socket: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DriveChange {
    pub(crate) drive_id: String,
    pub(crate) path_on_host: Option<PathBuf>,
    pub(crate) rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pmem {
    pub(crate) id: String,
    pub(crate) path_on_host: PathBuf,
    #[serde(default)]
    pub(crate) root_device: bool,
    #[serde(default)]
    pub(crate) read_only: bool,
    pub(crate) rate_limiter: Option<RateLimiter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PmemChange {
    pub(crate) id: String,
    pub(crate) rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Mac(pub(crate) [u8; 6]);

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_byte = |part: &&str| part.len() == 2 && part.chars().all(|c| c.is_ascii_hexdigit());
        let byte = |part| u8::from_str_radix(Some(part).filter(is_byte)?, 16).ok();
        let bytes: Option<Vec<_>> = text.split(':').map(byte).collect();
        let bytes = bytes.and_then(|it| it.try_into().ok());
        bytes.map(Self).ok_or(format!(
            "{text:?} is not a MAC address such as 06:00:ac:10:00:02"
        ))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Interface {
    pub(crate) iface_id: String,
    pub(crate) host_dev_name: String,
    pub(crate) guest_mac: Option<Mac>,
    pub(crate) mtu: Option<u16>,
    pub(crate) rx_rate_limiter: Option<RateLimiter>,
    pub(crate) tx_rate_limiter: Option<RateLimiter>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct InterfaceChange {
    pub(crate) iface_id: String,
    pub(crate) rx_rate_limiter: Option<RateLimiter>,
    pub(crate) tx_rate_limiter: Option<RateLimiter>,
}

/// A directory that the guest mounts by virtio-fs, with its id as the tag.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Share {
    pub(crate) fs_id: String,
    pub(crate) path_on_host: PathBuf,
    #[serde(default)]
    pub(crate) is_read_only: bool,
    /// Whom the guest sees as the owner of the files.
    #[serde(default)]
    pub(crate) guest_uid: u32,
    #[serde(default)]
    pub(crate) guest_gid: u32,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Vsock {
    #[serde(default, skip_serializing)]
    pub(crate) vsock_id: Option<String>,
    pub(crate) guest_cid: u32,
    pub(crate) uds_path: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Entropy {
    pub(crate) rate_limiter: Option<RateLimiter>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Balloon {
    pub(crate) amount_mib: u32,
    deflate_on_oom: bool,
    #[serde(default)]
    pub(crate) stats_polling_interval_s: u16,
    #[serde(default)]
    pub(crate) free_page_hinting: bool,
    #[serde(default)]
    free_page_reporting: bool,
}

impl Balloon {
    pub(crate) fn spec(self) -> BalloonSpec {
        let interval = Duration::from_secs(self.stats_polling_interval_s.into());
        BalloonSpec {
            target_pages: self.amount_mib.saturating_mul(PAGES_PER_MIB),
            deflate_on_oom: self.deflate_on_oom,
            statistics_interval: Some(interval).filter(|it| !it.is_zero()),
            free_page_reporting: self.free_page_reporting,
        }
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Serial {
    pub(crate) serial_out_path: Option<PathBuf>,
    pub(crate) rate_limiter: Option<TokenBucket>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum MmdsVersion {
    #[default]
    V1,
    V2,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Mmds {
    #[serde(default)]
    pub(crate) version: MmdsVersion,
    pub(crate) network_interfaces: Vec<String>,
    pub(crate) ipv4_address: Option<Ipv4Addr>,
    #[serde(default)]
    pub(crate) imds_compat: bool,
}

impl Mmds {
    pub(crate) fn address(&self) -> Ipv4Addr {
        self.ipv4_address
            .unwrap_or(Ipv4Addr::new(169, 254, 169, 254))
    }
}
