//! The emulated host's drivers, ports, clock and network.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result};
use keiki_emulator_agent::{MODULES_DIRECTORY, Port};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, AddressFamily, SendFlags, SocketType};
use rustix::time::{ClockId, clock_settime};

/// The kernel announces ports by no event that a process can wait on without udev.
const PORT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Loads the initramfs's kernel modules.
pub(crate) fn load_modules() -> Result<()> {
    let mut modules = entries(&Path::new("/").join(MODULES_DIRECTORY))?;
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| format!("cannot load {}", module.display()))?;
    }
    Ok(())
}

/// Opens a port, once it exists and its other end is connected.
pub(crate) fn open_port(port: Port) -> Result<File> {
    // The name is vport<device>p<port>, and there is one such device.
    let suffix = format!("p{}", port as u8);
    let is_port = |path: &PathBuf| {
        let name = path.to_string_lossy();
        name.starts_with("/dev/vport") && name.ends_with(&suffix)
    };
    let path = loop {
        match entries(Path::new("/dev"))?.into_iter().find(is_port) {
            Some(path) => break path,
            None => thread::sleep(PORT_POLL_INTERVAL),
        }
    };
    let file = File::options().read(true).write(true).open(&path);
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    while !is_connected(&file)? {
        thread::sleep(PORT_POLL_INTERVAL);
    }
    Ok(file)
}

fn is_connected(port: &File) -> io::Result<bool> {
    let mut fd = PollFd::new(port, PollFlags::OUT);
    poll(std::slice::from_mut(&mut fd), None)?;
    Ok(!fd.revents().contains(PollFlags::HUP))
}

fn entries(directory: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(directory)?
        .map(|entry| Ok(entry?.path()))
        .collect()
}

/// Sets the wall clock to a time since the Unix epoch.
pub(crate) fn set_time(now: Duration) -> Result<()> {
    clock_settime(ClockId::Realtime, now.try_into()?).context("cannot set the time")
}

/// Brings the loopback interface up, by one rtnetlink(7) request.
pub(crate) fn raise_loopback() -> Result<()> {
    const REQUEST_BYTES: u32 = 32;
    const RTM_SETLINK: u16 = 19;
    const NLM_F_REQUEST: u16 = 1;
    const LOOPBACK_INDEX: u32 = 1;
    const IFF_UP: u32 = 1;

    let request: [&[u8]; 8] = [
        // struct nlmsghdr: length, type, flags, sequence number and sender.
        &REQUEST_BYTES.to_ne_bytes(),
        &RTM_SETLINK.to_ne_bytes(),
        &NLM_F_REQUEST.to_ne_bytes(),
        &[0; 8],
        // struct ifinfomsg: family and type, index, flags, and the mask of flags to change.
        &[0; 4],
        &LOOPBACK_INDEX.to_ne_bytes(),
        &IFF_UP.to_ne_bytes(),
        &IFF_UP.to_ne_bytes(),
    ];
    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, None)?;
    net::send(socket, &request.concat(), SendFlags::empty()).context("cannot raise loopback")?;
    Ok(())
}
