//! Finds QEMU, describes the emulated machine to it, and owns its process.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Child, Stdio};
use std::{env, io};

use keiki_emulator_agent::{Port, ROOT_TAG, writable_tag};
use rustix::fs::Access;
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use crate::{Clock, Command, Error};

pub(crate) const PROGRAM: &str = "qemu-system-x86_64";

/// The machine has 24 virtio slots, of which the serial ports take one and the root another.
pub(crate) const MAX_WRITABLE: usize = 22;

/// Nothing here makes guests look faster than on a stock kernel, apart from `mitigations=off`.
const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0 quiet printk.time=0",
    // Any crash ends QEMU at once.
    "oops=panic panic=-1 reboot=t",
    // An emulator does not speculate.
    "mitigations=off",
    // Checks that compare emulated timers fail when this machine is busy.
    "tsc=reliable no_timer_check nowatchdog",
    // Boot-time work that nothing here needs.
    "cryptomgr.notests swiotlb=noforce rodata=off",
    "initcall_blacklist=jent_mod_init,load_system_certificate_list,bpf_tcp_ca_kfunc_init",
];

/// Looks for QEMU on `PATH`.
pub fn find_qemu() -> Result<PathBuf, Error> {
    env::split_paths(&env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into()))
        .map(|directory| directory.join(PROGRAM))
        .find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
        .ok_or(Error::NoQemu)
}

/// What QEMU boots.
pub(crate) struct Boot<'a> {
    pub(crate) qemu: &'a Path,
    pub(crate) kernel: &'a Path,
    pub(crate) initramfs: &'a File,
    pub(crate) tsc_khz: u64,
}

/// Our ends of the emulated host's ports. Each reaches its end when QEMU does.
pub(crate) struct Ports {
    /// The kernel's console, and QEMU's own complaints.
    pub(crate) console: UnixStream,
    pub(crate) control: UnixStream,
    pub(crate) stdin: UnixStream,
    pub(crate) stdout: UnixStream,
    pub(crate) stderr: UnixStream,
    pub(crate) tunnel: Option<UnixStream>,
}

/// A running QEMU. It dies when this is dropped, or with the thread that started it.
pub(crate) struct Qemu(Child);

impl Qemu {
    pub(crate) fn start(boot: &Boot, command: &Command) -> io::Result<(Self, Ports)> {
        let mut qemu = process::Command::new(boot.qemu);
        add_machine(&mut qemu, command);
        add_kernel(&mut qemu, boot);
        add_share(&mut qemu, ROOT_TAG, Path::new("/"), "on");
        for (index, directory) in command.writable.iter().enumerate() {
            add_share(&mut qemu, &writable_tag(index), directory, "off");
        }

        let (console, far_console) = UnixStream::pair()?;
        add_socket(&mut qemu, "console", &far_console);
        qemu.args([
            "-serial",
            "chardev:console",
            "-device",
            "virtio-serial-device,max_ports=6",
        ]);
        qemu.stdin(Stdio::null()).stdout(Stdio::null());
        qemu.stderr(OwnedFd::from(far_console.try_clone()?));

        let mut far_ends = vec![far_console];
        let mut connect = |port: Port| -> io::Result<UnixStream> {
            let (near, far) = UnixStream::pair()?;
            let (id, number) = (format!("{port:?}"), port as u8);
            add_socket(&mut qemu, &id, &far);
            qemu.arg("-device")
                .arg(format!("virtserialport,chardev={id},nr={number}"));
            far_ends.push(far);
            Ok(near)
        };
        let ports = Ports {
            console,
            control: connect(Port::Control)?,
            stdin: connect(Port::Stdin)?,
            stdout: connect(Port::Stdout)?,
            stderr: connect(Port::Stderr)?,
            tunnel: match command.listeners.as_slice() {
                [] if command.outside.is_none() => None,
                _ => Some(connect(Port::Tunnel)?),
            },
        };

        let inherited = far_ends.iter().map(AsRawFd::as_raw_fd);
        let child = spawn_tethered(
            qemu,
            inherited.chain([boot.initramfs.as_raw_fd()]).collect(),
        )?;
        Ok((Self(child), ports))
    }

    /// Ends QEMU, if it has not ended by itself, and reaps it.
    pub(crate) fn stop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.stop();
    }
}

fn add_machine(qemu: &mut process::Command, command: &Command) {
    let size = format!("{}M", command.memory_mib);
    let cpu = match command.fast_strings {
        true => "max",
        // Its own stepping gives it warm snapshots of its own.
        false => "max,erms=off,fsrm=off,stepping=9",
    };
    // With neither an HPET nor an ACPI timer, the kernel cannot second-guess the TSC's rate.
    qemu.args(["-machine", "microvm,rtc=on,memory-backend=ram"])
        .args(["-cpu", cpu])
        .args(["-global", "virtio-mmio.force-legacy=false"])
        .args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
        ])
        .args(["-m", &size])
        // Reserving it all would fail on a machine with less RAM, though little of it is touched.
        .args([
            "-object",
            &format!("memory-backend-ram,id=ram,size={size},reserve=off"),
        ])
        .args(["-smp", &command.cpus.to_string()])
        .args(["-accel", "tcg,tb-size=1024"]);
    if command.clock == Clock::Instructions {
        qemu.args(["-icount", "shift=0"]);
    }
}

fn add_kernel(qemu: &mut process::Command, boot: &Boot) {
    let arguments = format!(
        "{} tsc_early_khz={}",
        KERNEL_ARGUMENTS.join(" "),
        boot.tsc_khz
    );
    qemu.arg("-kernel")
        .arg(boot.kernel)
        .args([
            "-initrd",
            &format!("/proc/self/fd/{}", boot.initramfs.as_raw_fd()),
        ])
        .args(["-append", &arguments]);
}

/// Files are reached with our own rights, and `remap` keeps inode numbers apart across mounts.
fn add_share(qemu: &mut process::Command, tag: &str, directory: &Path, read_only: &str) {
    let mut share = OsString::from(format!(
        "local,id={tag},readonly={read_only},security_model=none,multidevs=remap,path="
    ));
    share.push(option_value(directory));
    qemu.arg("-fsdev").arg(share);
    qemu.args([
        "-device",
        &format!("virtio-9p-device,fsdev={tag},mount_tag={tag}"),
    ]);
}

fn add_socket(qemu: &mut process::Command, id: &str, socket: &UnixStream) {
    qemu.args([
        "-chardev",
        &format!("socket,id={id},fd={}", socket.as_raw_fd()),
    ]);
}

/// In QEMU's options a comma is doubled, and no other byte is special.
fn option_value(path: &Path) -> OsString {
    let pieces: Vec<_> = path
        .as_os_str()
        .as_bytes()
        .split(|&byte| byte == b',')
        .collect();
    OsString::from_vec(pieces.join(&b",,"[..]))
}

/// Starts `qemu` with the descriptors `inherited`, out of the terminal's reach, and bound to die
/// with the calling thread.
#[expect(
    unsafe_code,
    reason = "these settings can be made only between fork and exec"
)]
fn spawn_tethered(mut qemu: process::Command, inherited: Vec<RawFd>) -> io::Result<Child> {
    let parent = getpid();
    let tether = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(Errno::SRCH.into());
        }
        for &fd in &inherited {
            // SAFETY: our caller holds the descriptors open, and the child has copies of them.
            fcntl_setfd(unsafe { BorrowedFd::borrow_raw(fd) }, FdFlags::empty())?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls; it neither allocates nor takes a lock.
    unsafe { qemu.pre_exec(tether) }.process_group(0).spawn()
}
