//! Booting a template from its kernel.

use std::fs::File;
use std::io::{self, Cursor, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cpio::NewcBuilder;
use keiki_protocol::{Hello, PORT, Request, VERSION};
use keiki_snapshot::{PAGE_SIZE, Stack};
use keiki_vmm::{
    BootConfig, Launcher, Monitor, REPORTING_ORDER, Source, SpawnOptions, WORKSPACE_TAG,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::disk::{self, Disk};
use crate::metadata::Metadata;
use crate::origin::Origin;
use crate::sandbox::socket_pair;
use crate::session::{Answer, Session};
use crate::{Build, Error, Machine, Result, Sandbox, Template, find_launcher};

const INIT: &[u8] = include_bytes!(env!("GUEST_INIT"));
const COMMAND_LINE: &str = concat!(
    "console=ttyS0 quiet keiki.root=/dev/pmem0",
    // A panic or a reboot is a triple fault, which ends the monitor at once.
    " panic=-1 reboot=t",
    // The watchdog wakes an idle guest twice a second, and takes a restore for a broken clock.
    " tsc=nowatchdog",
    // No device needs a bounce buffer, which a guest with RAM above 4 GiB would set aside.
    " swiotlb=noforce",
);
/// Enough for a distribution's kernel on a slow emulator.
const BOOT_TIME: Duration = Duration::from_secs(300);
/// How often a long wait looks for a request to cancel.
pub(crate) const CANCEL_TIME: Duration = Duration::from_millis(100);

const DIRECTORY: u32 = 0o040_755;
const EXECUTABLE: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;

/// What any monitor needs to boot a template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BootFiles {
    /// The kernel.
    pub kernel: PathBuf,
    /// A cpio archive that holds keiki's init.
    pub initramfs: Vec<u8>,
    /// The kernel's parameters, for a machine with the root image as `/dev/pmem0`.
    pub command_line: String,
}

impl Template {
    /// What `machine` boots, apart from the root [image](Self::image).
    #[doc(hidden)]
    pub fn boot_files(&self, machine: &Machine) -> Result<BootFiles> {
        Ok(BootFiles {
            kernel: self.kernel_for(machine),
            initramfs: initramfs(Vec::new()).map_err(Error::system("pack the initramfs"))?,
            command_line: command_line(machine),
        })
    }

    fn kernel_for(&self, machine: &Machine) -> PathBuf {
        machine.kernel.clone().unwrap_or_else(|| self.kernel())
    }

    /// Boots a sandbox from its kernel, and returns when its init has answered. It can run commands,
    /// but has no interpreter and no workspace. A clone of the [warm](Self::warm) snapshot has both.
    pub fn boot(&self, machine: &Machine, build: &Build<'_>) -> Result<Sandbox> {
        machine.check()?;
        boot(self, machine, build)
    }
}

fn boot(template: &Template, machine: &Machine, build: &Build<'_>) -> Result<Sandbox> {
    let path = template.kernel_for(machine);
    let initramfs = initramfs_file().map_err(Error::system("pack the initramfs"))?;
    let kernel = File::open(&path).map_err(Error::file("open the kernel", &path))?;
    let (home, root) = (&template.home, &template.manifest.root);
    let image = root.open_image(home)?;
    let image_bytes = image.iter().map(|piece| Ok(piece.metadata()?.len()));
    let image_bytes: io::Result<u64> = image_bytes.sum();
    machine.check_room_for_image(image_bytes.map_err(Error::system("measure the root image"))?)?;
    let layers = (machine.disk_bytes.map(|bytes| disk::format(bytes, build))).transpose()?;
    let disk = Disk::over(layers.as_ref(), home)?;
    let config = BootConfig {
        vcpus: machine.cpus,
        memory_bytes: machine.memory_bytes as usize,
        command_line: device_parameters(machine) + &command_line(machine),
        workspace_owner: root.owner(),
    };
    let memory = Stack::zeroed(config.memory_bytes / PAGE_SIZE);
    let source = Source::Boot {
        config,
        kernel: &kernel,
        initramfs: &initramfs,
        disk: layers.as_ref(),
    };
    let launcher = Launcher::start(&find_launcher()?, home.place(), &image, source)?;
    let origin = Origin::booting(home, Metadata::new(template, machine), memory, launcher);
    let (switchboard, caller) = socket_pair()?;
    let mut monitor = origin.launcher()?.spawn(SpawnOptions {
        console: machine.console.as_ref().map(|console| console.as_fd()),
        disk_top: disk.as_ref().map(|it| it.top().as_fd()),
        switchboard: Some(caller.as_fd()),
        ..SpawnOptions::default()
    })?;
    match greet(&mut monitor, build) {
        Ok(session) => Sandbox::new(
            monitor,
            session,
            switchboard,
            Arc::new(origin),
            Arc::default(),
            disk,
        ),
        Err(Error::Kernel { problem, .. }) => Err(Error::Kernel { path, problem }),
        Err(Error::Crashed { what, console }) if console.is_empty() => Err(Error::Kernel {
            path,
            problem: format!(
                "{what}, and printed nothing; is it an x86-64 Linux kernel with \
                 CONFIG_SERIAL_8250_CONSOLE?"
            ),
        }),
        Err(error) => Err(error),
    }
}

/// The monitor holds the connection back until init knocks.
fn greet(monitor: &mut Monitor, build: &Build<'_>) -> Result<Session> {
    let deadline = Instant::now() + BOOT_TIME;
    let mut session = Session::new(monitor.connect(PORT, true)?);
    session.tell(&Request::Hello(Hello { version: VERSION }));
    while Instant::now() < deadline {
        build.check()?;
        if session
            .exchange(Some(Instant::now() + CANCEL_TIME), &[])
            .is_err()
        {
            break;
        }
        if session.answer == Some(Answer::Welcome) {
            return Ok(session);
        }
    }
    Err(Error::Crashed {
        what: format!(
            "the guest refused the host, or did not answer within {} s of booting",
            BOOT_TIME.as_secs()
        ),
        console: monitor.console()?,
    })
}

/// For the devices that only a sandbox's monitor has.
fn device_parameters(machine: &Machine) -> String {
    let disk = machine.disk_bytes.map_or("", |_| "keiki.disk=/dev/vda ");
    format!(
        "keiki.workspace={WORKSPACE_TAG} page_reporting.page_reporting_order={REPORTING_ORDER} {disk}"
    )
}

fn command_line(machine: &Machine) -> String {
    format!("{COMMAND_LINE} {}", machine.kernel_args)
}

/// Packed once for all the machines that this process boots. Each gets its own offset in it.
fn initramfs_file() -> io::Result<File> {
    static PACKED: OnceLock<File> = OnceLock::new();
    let packed = match PACKED.get() {
        Some(packed) => packed,
        None => {
            let file = initramfs(File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?))?;
            PACKED.get_or_init(|| file)
        }
    };
    File::open(format!("/proc/self/fd/{}", packed.as_raw_fd()))
}

fn initramfs<W: Write>(output: W) -> io::Result<W> {
    let console = NewcBuilder::new("dev/console").rdev_major(5).rdev_minor(1);
    let entries = [
        (NewcBuilder::new("dev").mode(DIRECTORY), &[][..]),
        (console.mode(CHARACTER_DEVICE), &[]),
        (NewcBuilder::new("init").mode(EXECUTABLE), INIT),
    ];
    let entries = entries
        .into_iter()
        .map(|(entry, bytes)| (entry, Cursor::new(bytes)));
    cpio::write_cpio(entries, output)
}
