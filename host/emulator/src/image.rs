//! The emulated host's kernel and initramfs.
//!
//! The kernel and its modules are cached. The agent is part of this binary and is appended in
//! memory on each run, so a new keiki needs no new download and leaves no old file behind.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;
use keiki_emulator_agent::MODULES_DIRECTORY;
use keiki_toolchain::cache::{self, Workshop};
use keiki_toolchain::{IoContext, Job, debian, fingerprint};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::Error;
use crate::kernel::{Module, Package};

const KERNEL_PACKAGE: &str = "linux-image-6.12-amd64";
/// The modules to load. Those that they depend on come with them.
const MODULES: [&str; 6] = [
    "virtio_mmio",
    "9pnet_virtio",
    "9p",
    "kvm_amd",
    "vhost_vsock",
    "tun",
];

/// Part of the cache's key: change it when the files below come to be made differently.
const FORMAT_VERSION: &str = "3";
const KERNEL_FILE: &str = "vmlinux";
const MODULES_FILE: &str = "modules.cpio";
/// These two are for whoever passes the kernel on, and so must say how to get its source.
const CONFIG_FILE: &str = "config";
const PACKAGE_FILE: &str = "package";

const AGENT: &[u8] = include_bytes!(env!("AGENT_BINARY"));

/// The cached files.
#[derive(Debug)]
pub(crate) struct Image {
    directory: PathBuf,
}

impl Image {
    pub(crate) fn get_or_build(cache_dir: &Path, job: &Job) -> Result<Self, Error> {
        let recipe = [FORMAT_VERSION, KERNEL_PACKAGE].into_iter().chain(MODULES);
        let name = format!("emulator-{}", fingerprint(recipe));
        let directory = cache::get_or_build(cache_dir, &name, job, |shop| build(shop, job))?;
        Ok(Self { directory })
    }

    pub(crate) fn kernel(&self) -> PathBuf {
        self.directory.join(KERNEL_FILE)
    }

    /// The modules' archive and then the agent's, in a file that has no name.
    pub(crate) fn initramfs(&self) -> Result<File, Error> {
        let assemble = || {
            let mut file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
            io::copy(
                &mut File::open(self.directory.join(MODULES_FILE))?,
                &mut file,
            )?;
            append(&mut file, "init", libc::S_IFREG, AGENT)?;
            cpio::newc::trailer(file)
        };
        assemble().map_err(|source| Error::Cache {
            directory: self.directory.clone(),
            source,
        })
    }
}

fn build(shop: &Workshop, job: &Job) -> Result<(), keiki_toolchain::Error> {
    let deb = debian::download(KERNEL_PACKAGE, &shop.scratch, job)?;
    let unpacked = shop.scratch.join("unpacked");
    deb.extract(&unpacked, job)?;

    job.step("preparing the emulated host");
    let package = Package::index(&unpacked).cannot("read", &deb.path)?;
    let vmlinux = package.vmlinux().cannot("read", &deb.path)?;
    job.check()?;
    let modules = package.modules(&MODULES).cannot("read", &deb.path)?;
    let config = package.config().cannot("read", &deb.path)?;
    let origin = format!("{} {}\n", deb.name, deb.version);

    fs::write(shop.output.join(KERNEL_FILE), vmlinux)
        .and_then(|()| fs::write(shop.output.join(CONFIG_FILE), config))
        .and_then(|()| fs::write(shop.output.join(PACKAGE_FILE), origin))
        .and_then(|()| archive(&modules, File::create(shop.output.join(MODULES_FILE))?))
        .cannot("write to", &shop.output)
}

/// Archives the modules under names that sort in the order of loading.
fn archive(modules: &[Module], mut output: File) -> io::Result<()> {
    append(&mut output, MODULES_DIRECTORY, libc::S_IFDIR, &[])?;
    for (position, Module { name, elf }) in modules.iter().enumerate() {
        let path = format!("{MODULES_DIRECTORY}/{position:03}-{name}.ko");
        append(&mut output, &path, libc::S_IFREG, elf)?;
    }
    cpio::newc::trailer(output).map(drop)
}

fn append(output: &mut File, path: &str, kind: u32, content: &[u8]) -> io::Result<()> {
    let size = u32::try_from(content.len()).map_err(io::Error::other)?;
    let mut entry = NewcBuilder::new(path)
        .mode(kind | 0o755)
        .write(output, size);
    entry.write_all(content)?;
    entry.finish().map(drop)
}
