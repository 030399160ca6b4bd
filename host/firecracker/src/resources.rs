//! A machine's configuration, and the host's files and devices that it names.
//!
//! Each setting is checked and opened before anything is replaced, so a refusal changes nothing.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use keiki_vmm::standalone::{Cmdline, CpuTemplate, Disk, Exchange, Kernel, MAX_TAG_BYTES, Tap};
use rustix::fs::{Mode, OFlags};

use crate::config::{self, Config, Named, RateLimiter};
use crate::error::{Context, Fault, Result, refuse};

const DEFAULT_BOOT_ARGS: &str = "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";
const MAX_COMMAND_LINE_BYTES: usize = 2048;
/// IPv4's least.
const MIN_MTU: u16 = 68;

#[derive(Default)]
pub(crate) struct Resources {
    pub(crate) config: Config,
    pub(crate) cpu_template: CpuTemplate,
    /// The kernel, the initramfs and the user's parameters.
    boot: Option<(File, Option<File>, Cmdline)>,
    /// By their devices' ids.
    pub(crate) disks: BTreeMap<String, Arc<Disk>>,
    pub(crate) taps: BTreeMap<String, Arc<Tap>>,
    pub(crate) exchange: Option<Arc<Exchange>>,
}

/// Puts `device` in the place of the one with its id, or else last.
fn place<T: Named>(devices: &mut Vec<T>, device: T) {
    match devices.iter_mut().find(|it| it.id() == device.id()) {
        Some(old) => *old = device,
        None => devices.push(device),
    }
}

/// Opens a file without waiting, as one would for a FIFO.
pub(crate) fn open(what: &str, path: &Path, writable: bool) -> Result<File> {
    let file = File::options()
        .read(true)
        .write(writable)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    file.cannot(format_args!("open the {what} {path:?}"))
}

pub(crate) fn open_directory(path: &Path) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).cannot_at("open the directory", path)
}

impl Resources {
    /// Takes the size and the devices of `config`.
    pub(crate) fn set_all(&mut self, config: Config) -> Result<()> {
        self.set_machine(&config.machine_config.into())?;
        config
            .drives
            .into_iter()
            .try_for_each(|it| self.set_drive(it))?;
        config
            .pmem
            .into_iter()
            .try_for_each(|it| self.set_pmem(it))?;
        config
            .network_interfaces
            .into_iter()
            .try_for_each(|it| self.set_interface(it))?;
        config
            .fs
            .into_iter()
            .try_for_each(|it| self.set_share(it))?;
        config
            .balloon
            .into_iter()
            .try_for_each(|it| self.set_balloon(it))?;
        config
            .mmds_config
            .into_iter()
            .try_for_each(|it| self.set_mmds(it))?;
        config
            .entropy
            .into_iter()
            .for_each(|it| self.set_entropy(it));
        config
            .vsock
            .into_iter()
            .try_for_each(|it| self.set_vsock(it))
    }

    pub(crate) fn set_machine(&mut self, change: &config::MachineChange) -> Result<()> {
        let machine = self.config.machine_config.changed(change)?;
        if self
            .config
            .balloon
            .is_some_and(|it| it.amount_mib as usize > machine.mem_size_mib)
        {
            refuse!("mem_size_mib would be less than the balloon's amount_mib");
        }
        if change.cpu_template.is_some() {
            self.cpu_template = CpuTemplate::default();
        }
        self.config.machine_config = machine;
        Ok(())
    }

    pub(crate) fn set_boot_source(&mut self, source: config::BootSource) -> Result<()> {
        let kernel = open("kernel", &source.kernel_image_path, false)?;
        let initramfs = source
            .initrd_path
            .as_ref()
            .map(|it| open("initrd", it, false))
            .transpose()?;
        let arguments = source.boot_args.as_deref().unwrap_or(DEFAULT_BOOT_ARGS);
        if arguments.contains('\0') {
            refuse!("boot_args cannot hold a NUL");
        }
        let line =
            Cmdline::try_from(arguments, MAX_COMMAND_LINE_BYTES).cannot("use these boot_args")?;
        (self.boot, self.config.boot_source) = (Some((kernel, initramfs, line)), source);
        Ok(())
    }

    /// Refuses a second root, unless the first is the `drive` or the `pmem` that is being replaced.
    fn check_no_other_root(&self, drive: Option<&str>, pmem: Option<&str>) -> Result<()> {
        let drives =
            (self.config.drives.iter()).filter(|it| it.is_root_device && Some(it.id()) != drive);
        let images = (self.config.pmem.iter()).filter(|it| it.root_device && Some(it.id()) != pmem);
        match drives.map(Named::id).chain(images.map(Named::id)).next() {
            Some(other) => refuse!("{other:?} is already the root device"),
            None => Ok(()),
        }
    }

    pub(crate) fn set_drive(&mut self, mut drive: config::Drive) -> Result<()> {
        if drive.socket.is_some() {
            return Err(Fault::Unsupported("vhost-user drives; give a path_on_host"));
        }
        if drive.is_root_device {
            self.check_no_other_root(Some(drive.id()), None)?;
        }
        let Some(path) = &drive.path_on_host else {
            refuse!("a drive needs a path_on_host");
        };
        let disk = Disk::open(path, *drive.is_read_only.get_or_insert(false))
            .cannot_at("open the drive", path)?;
        drive.io_engine.get_or_insert_default();
        drive.rate_limiter = RateLimiter::changed(None, drive.rate_limiter);
        self.disks.insert(drive.drive_id.clone(), Arc::new(disk));
        place(&mut self.config.drives, drive);
        // The root must be /dev/vda.
        self.config.drives.sort_by_key(|it| !it.is_root_device);
        Ok(())
    }

    /// Its file is opened only at the start, as Firecracker's is.
    pub(crate) fn set_pmem(&mut self, pmem: config::Pmem) -> Result<()> {
        if pmem.root_device {
            self.check_no_other_root(None, Some(pmem.id()))?;
        }
        place(&mut self.config.pmem, pmem);
        Ok(())
    }

    pub(crate) fn set_interface(&mut self, mut interface: config::Interface) -> Result<()> {
        let mut others =
            (self.config.network_interfaces.iter()).filter(|it| it.id() != interface.id());
        if let Some(other) =
            others.find(|it| it.guest_mac.is_some() && it.guest_mac == interface.guest_mac)
        {
            refuse!("the interface {:?} already has that guest_mac", other.id());
        }
        if interface.mtu.is_some_and(|mtu| mtu < MIN_MTU) {
            refuse!("the mtu must be at least {MIN_MTU}");
        }
        let name = &interface.host_dev_name;
        let tap = match self.taps.get(interface.id()).filter(|it| it.name() == name) {
            Some(same) => same.clone(),
            None => Arc::new(Tap::open(name).cannot(format_args!("open the TAP device {name:?}"))?),
        };
        interface.host_dev_name = tap.name().into();
        for limiter in [
            &mut interface.rx_rate_limiter,
            &mut interface.tx_rate_limiter,
        ] {
            *limiter = RateLimiter::changed(None, *limiter);
        }
        self.taps.insert(interface.iface_id.clone(), tap);
        place(&mut self.config.network_interfaces, interface);
        Ok(())
    }

    pub(crate) fn set_share(&mut self, share: config::Share) -> Result<()> {
        if !(1..=MAX_TAG_BYTES).contains(&share.fs_id.len()) {
            refuse!(
                "an fs_id is the tag that the guest mounts, and has 1 to {MAX_TAG_BYTES} bytes"
            );
        }
        open_directory(&share.path_on_host)?;
        place(&mut self.config.fs, share);
        Ok(())
    }

    pub(crate) fn set_vsock(&mut self, vsock: config::Vsock) -> Result<()> {
        let (path, real) = (&vsock.uds_path, |path: &Path| path.canonicalize().ok());
        let is_same =
            |it: &Arc<Exchange>| real(path).is_some_and(|path| Some(path) == real(it.path()));
        if !self.exchange.as_ref().is_some_and(is_same) {
            let exchange =
                Exchange::bind(path).cannot_at("listen for vsock connections at", path)?;
            // If the old socket had been removed, its name may now be the new one's.
            if !self.exchange.as_ref().is_some_and(is_same) {
                self.remove_socket();
            }
            self.exchange = Some(Arc::new(exchange));
        }
        self.config.vsock = Some(vsock);
        Ok(())
    }

    /// Takes away the vsock's socket, which would be in the way of another try.
    pub(crate) fn remove_socket(&mut self) {
        if let Some(exchange) = self.exchange.take() {
            let _ = fs::remove_file(exchange.path());
        }
    }

    pub(crate) fn set_entropy(&mut self, entropy: config::Entropy) {
        self.config.entropy = Some(config::Entropy {
            rate_limiter: RateLimiter::changed(None, entropy.rate_limiter),
        });
    }

    pub(crate) fn set_balloon(&mut self, balloon: config::Balloon) -> Result<()> {
        if balloon.free_page_hinting {
            return Err(Fault::Unsupported(
                "free page hinting; use free_page_reporting",
            ));
        }
        if balloon.amount_mib as usize > self.config.machine_config.mem_size_mib {
            refuse!("the balloon's amount_mib is more than the machine's mem_size_mib");
        }
        self.config.balloon = Some(balloon);
        Ok(())
    }

    pub(crate) fn set_mmds(&mut self, mut mmds: config::Mmds) -> Result<()> {
        // RFC 3927 reserves the first and the last 256 addresses.
        if !matches!(mmds.address().octets(), [169, 254, 1..=254, _]) {
            refuse!("the ipv4_address must be link-local: from 169.254.1.0 to 169.254.254.255");
        }
        if mmds.network_interfaces.is_empty() {
            refuse!("network_interfaces must name at least one");
        }
        if let Some(unknown) = mmds
            .network_interfaces
            .iter()
            .find(|id| !self.taps.contains_key(*id))
        {
            refuse!("there is no network interface {unknown:?}");
        }
        mmds.ipv4_address = Some(mmds.address());
        self.config.mmds_config = Some(mmds);
        Ok(())
    }

    /// What to boot, with the root device added to the user's parameters.
    pub(crate) fn kernel(&self) -> Result<Kernel<'_>> {
        let Some((image, initramfs, arguments)) = &self.boot else {
            refuse!("there is no kernel to boot; send one to /boot-source first");
        };
        let drive = self
            .config
            .drives
            .iter()
            .find(|it| it.is_root_device)
            .map(|it| {
                let device = it
                    .partuuid
                    .as_ref()
                    .map_or("/dev/vda".into(), |id| format!("PARTUUID={id}"));
                (device, it.is_read_only == Some(true))
            });
        let pmem = self
            .config
            .pmem
            .iter()
            .enumerate()
            .find(|(_, it)| it.root_device);
        let root = drive.or(pmem.map(|(index, it)| (format!("/dev/pmem{index}"), it.read_only)));
        let root = root.map(|(device, read_only)| {
            format!("root={device} {}", if read_only { "ro" } else { "rw" })
        });

        let mut command_line = arguments.clone();
        for parameters in ["pci=off"].into_iter().chain(root.as_deref()) {
            command_line
                .insert_str(parameters)
                .cannot("add the root device to the boot_args")?;
        }
        Ok(Kernel {
            image,
            initramfs: initramfs.as_ref(),
            command_line,
        })
    }
}
