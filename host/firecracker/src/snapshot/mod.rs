//! `/snapshot/create` and `/snapshot/load`. The memory file is as Firecracker's, and the state file
//! is keiki's own.

mod state_file;

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use keiki_vmm::standalone::{Backing, FaultRegion, Saved, Spec, Vm};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};

use self::state_file::Description;
pub(crate) use self::state_file::{FORMAT_VERSION, format_version};
use crate::error::{Context, Result, refuse};
use crate::resources::{self, Resources};

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
enum Kind {
    #[default]
    Full,
    Diff,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Create {
    #[serde(default)]
    snapshot_type: Kind,
    snapshot_path: PathBuf,
    mem_file_path: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Load {
    snapshot_path: PathBuf,
    pub(crate) mem_file_path: Option<PathBuf>,
    mem_backend: Option<Backend>,
    #[serde(default)]
    pub(crate) enable_diff_snapshots: bool,
    #[serde(default)]
    track_dirty_pages: bool,
    #[serde(default)]
    pub(crate) resume_vm: bool,
    #[serde(default)]
    network_overrides: Vec<NetworkOverride>,
    vsock_override: Option<VsockOverride>,
    #[serde(default)]
    clock_realtime: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Backend {
    backend_type: BackendType,
    backend_path: PathBuf,
}

#[derive(Clone, Copy, Deserialize)]
enum BackendType {
    File,
    Uffd,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NetworkOverride {
    iface_id: String,
    host_dev_name: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VsockOverride {
    uds_path: PathBuf,
}

impl Create {
    pub(crate) fn is_full(&self) -> bool {
        self.snapshot_type == Kind::Full
    }

    /// Both files are written in place: they may be mounted into a jail, and a diff is merged into
    /// what its file holds. Neither is touched until all else has been checked.
    pub(crate) fn write(&self, vm: &Vm, resources: &Resources) -> Result<()> {
        let description = Description {
            config: resources.config.clone(),
            cpu_template: resources.cpu_template.clone(),
        };
        let state = state_file::encode(&description, &vm.state()?)?;
        vm.flush()?;
        let ((state_file, one), (memory_file, other)) =
            (create(&self.snapshot_path)?, create(&self.mem_file_path)?);
        if one == other {
            refuse!("snapshot_path and mem_file_path are the same file");
        }
        // If what follows fails, no old state may be left to go with memory that is partly new.
        (state_file.set_len(0).and_then(|()| state_file.sync_all()))
            .cannot_at("write", &self.snapshot_path)?;
        let commit = || {
            state_file.write_all_at(&state, 0)?;
            state_file.sync_all()
        };
        Ok(vm.save_memory(&memory_file, self.is_full(), commit)?)
    }
}

/// Opens `path` for writing, and says which file it is.
fn create(path: &Path) -> Result<(File, [u64; 2])> {
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(false)
        .custom_flags(libc::O_NONBLOCK);
    let opened = options
        .open(path)
        .and_then(|file| file.metadata().map(|it| (file, [it.dev(), it.ino()])));
    opened.cannot_at("write", path)
}

impl Load {
    fn backend(&self) -> Result<(BackendType, &Path)> {
        match (&self.mem_backend, &self.mem_file_path) {
            (Some(backend), None) => Ok((backend.backend_type, &backend.backend_path)),
            (None, Some(path)) => Ok((BackendType::File, path)),
            _ => refuse!("give either mem_backend or mem_file_path"),
        }
    }

    /// Reads the state file, and opens what its machine needs.
    pub(crate) fn open(&self) -> Result<(Resources, Vec<u8>)> {
        self.backend()?;
        let (
            Description {
                mut config,
                cpu_template,
            },
            state,
        ) = state_file::read(&self.snapshot_path)?;
        for NetworkOverride {
            iface_id,
            host_dev_name,
        } in &self.network_overrides
        {
            match config
                .network_interfaces
                .iter_mut()
                .find(|it| it.iface_id == *iface_id)
            {
                Some(interface) => interface.host_dev_name.clone_from(host_dev_name),
                None => refuse!("the snapshot has no network interface {iface_id:?} to override"),
            }
        }
        match (&mut config.vsock, &self.vsock_override) {
            (Some(vsock), Some(it)) => vsock.uds_path.clone_from(&it.uds_path),
            (None, Some(_)) => refuse!("the snapshot has no vsock to override"),
            (_, None) => {}
        }
        config.machine_config.track_dirty_pages =
            self.track_dirty_pages || self.enable_diff_snapshots;

        let mut resources = Resources::default();
        resources.config.boot_source = config.boot_source.clone();
        resources.set_all(config)?;
        resources.cpu_template = cpu_template;
        Ok((resources, state))
    }

    pub(crate) fn restore(&self, spec: Spec, state: &[u8]) -> Result<Vm> {
        let saved = |memory| Saved {
            state,
            memory,
            catches_up: self.clock_realtime,
        };
        Ok(match self.backend()? {
            (BackendType::File, _) if spec.huge_pages => {
                refuse!(
                    "a file cannot be mapped with huge pages; load this snapshot with the Uffd backend"
                )
            }
            (BackendType::File, path) => Vm::restore(
                spec,
                saved(Backing::File(&resources::open("memory file", path, false)?)),
            )?,
            (BackendType::Uffd, path) => Vm::restore(
                spec,
                saved(Backing::Faults(&|uffd, regions| {
                    hand_over(path, uffd, regions)
                })),
            )?,
        })
    }
}

/// Firecracker's handshake with a page-fault handler: one message, with the descriptor.
fn hand_over(path: &Path, uffd: &OwnedFd, regions: &[FaultRegion]) -> io::Result<()> {
    let describe = |it: &FaultRegion| {
        json!({
            "base_host_virt_addr": it.address,
            "size": it.bytes,
            "offset": it.offset,
            "page_size": it.page_bytes,
            // This is in bytes too, whatever its name says.
            "page_size_kib": it.page_bytes,
        })
    };
    let message = Value::from_iter(regions.iter().map(describe)).to_string();
    let (mut space, descriptors) = (
        [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))],
        [uffd.as_fd()],
    );
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let socket = UnixStream::connect(path)
        .map_err(|error| io::Error::other(format!("{path:?}: {error}")))?;
    sendmsg(
        &socket,
        &[IoSlice::new(message.as_bytes())],
        &mut control,
        SendFlags::NOSIGNAL,
    )?;
    // Handlers take the end of this socket for the end of the machine.
    std::mem::forget(socket);
    Ok(())
}
