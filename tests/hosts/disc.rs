//! A bootable disc with a host's kernel, this program, and a small template.
//!
//! Bochs has no virtio, and reading is slow there. So the initramfs holds only what mounts the
//! disc, from which the rest is paged in as it is needed.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use keiki_emulator::kernel::Package;
use keiki_sandbox::{Build, Home, Recipe, Template};
use keiki_toolchain::{Error, Tool, cache, debian, fingerprint};

use crate::fixture::home;
use crate::{Host, INSIDE};

/// The disc's name in its directory.
pub(crate) const FILE: &str = "disc.iso";

const INIT: &str = include_str!("init.sh");
const DISC_MODULES: [&str; 3] = ["ata_piix", "sr_mod", "isofs"];
const KERNEL_ARGUMENTS: &[&str] = &[
    "console=ttyS0,115200 loglevel=5 oops=panic panic=-1",
    // An emulator does not speculate, and its timers disagree when this machine is busy.
    "mitigations=off tsc=reliable no_timer_check nowatchdog",
    // Boot-time work that nothing here needs.
    "cryptomgr.notests init_on_alloc=0",
];

pub(crate) fn make(host: Host, directory: &Path) {
    let tree = directory.join("tree");
    for name in ["dev", "home", "isolinux", "proc", "sys", "tmp"] {
        fs::create_dir_all(tree.join(name)).unwrap();
    }
    let configuration = format!(
        "default host\nlabel host\nlinux /boot/kernel\ninitrd /boot/initramfs\n\
         append {} {INSIDE}={} KVM_OPTIONS={}\n",
        KERNEL_ARGUMENTS.join(" "),
        host.name,
        host.emulator.kvm_options(host.has_nested_paging),
    );
    fs::write(tree.join("isolinux/isolinux.cfg"), configuration).unwrap();

    let mut files = vec![
        ("boot".into(), boot_files(host)),
        ("checks".into(), std::env::current_exe().unwrap()),
        (
            "keiki-launcher".into(),
            env!("CARGO_BIN_EXE_keiki-launcher").into(),
        ),
        (
            "isolinux/isolinux.bin".into(),
            "/usr/lib/ISOLINUX/isolinux.bin".into(),
        ),
        (
            "isolinux/ldlinux.c32".into(),
            "/usr/lib/syslinux/modules/bios/ldlinux.c32".into(),
        ),
    ];
    files.extend(template_files(&directory.join("home")));
    let grafts = (files.iter()).map(|(to, from)| format!("{}={}", to.display(), from.display()));
    Tool::new("xorriso", "xorriso")
        .call()
        .args(["-as", "mkisofs", "-r", "-graft-points", "-o", FILE])
        .args(["-b", "isolinux/isolinux.bin", "-no-emul-boot"])
        .args(["-boot-load-size", "4", "-boot-info-table"])
        .arg(tree)
        .args(grafts)
        .dir(directory)
        .run(&Build::unattended())
        .unwrap();
}

/// Makes a home whose `python` preloads nothing. Returns its files' paths, on the disc and here.
fn template_files(path: &Path) -> Vec<(PathBuf, PathBuf)> {
    let (own, build) = (Home::new(path).unwrap(), Build::unattended());
    fs::create_dir_all(home().cache()).unwrap();
    fs::create_dir(path).unwrap();
    symlink(home().cache(), own.cache()).unwrap();
    let mut recipe = Recipe::stock("python");
    (recipe.preload, recipe.memory_bytes) = (Some(Vec::new()), Some(128 << 20));
    let template = Template::build(&own, "python", &recipe, &build).unwrap();
    template.store().unwrap();
    let on_disc = |file: &Path| Path::new("home").join(file.strip_prefix(path).unwrap());
    let files = template
        .files()
        .unwrap()
        .into_iter()
        .chain([template.kernel()]);
    files.map(|file| (on_disc(&file), file)).collect()
}

/// The cached directory that holds `kernel` and `initramfs`.
fn boot_files(host: Host) -> PathBuf {
    let modules = [&DISC_MODULES[..], &[host.emulator.kvm_module()]].concat();
    let recipe = [&[INIT, host.linux.package], &modules[..]].concat();
    let (name, job) = (
        format!("test-host-{}", fingerprint(recipe)),
        Build::unattended(),
    );
    let build = |shop: &cache::Workshop| -> Result<(), Error> {
        let (unpacked, root) = (shop.scratch.join("unpacked"), shop.scratch.join("root"));
        debian::download("busybox-static", &shop.scratch, &job)?.extract(&root, &job)?;
        debian::download(host.linux.package, &shop.scratch, &job)?.extract(&unpacked, &job)?;
        let package = Package::index(&unpacked).unwrap();
        fs::write(shop.output.join("kernel"), package.bzimage().unwrap()).unwrap();
        for (position, module) in package.modules(&modules).unwrap().iter().enumerate() {
            let name = format!("{position:02}-{}.ko", module.name);
            fs::write(root.join(name), &module.elf).unwrap();
        }
        fs::write(root.join("init"), INIT).unwrap();
        fs::set_permissions(root.join("init"), Permissions::from_mode(0o755)).unwrap();
        let shell = Tool::new("sh", "dash").call().dir(&root);
        shell
            .args(["-c", "find . | cpio --create --format=newc --owner=0:0"])
            .stdout(File::create(shop.output.join("initramfs")).unwrap())
            .run(&job)
    };
    cache::get_or_build(&home().cache(), &name, &job, build).unwrap()
}
