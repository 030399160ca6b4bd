//! Takes what the emulated host needs from an unpacked Debian kernel package.
//!
//! Everything is decompressed here, once, since an emulated processor would take seconds over it
//! on every boot.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The files of an unpacked kernel package, by name, with `-` spelled `_` as the kernel does.
#[derive(Debug)]
pub struct Package(HashMap<String, PathBuf>);

/// A kernel module, ready to load.
#[derive(Debug)]
pub struct Module {
    /// Its name, without `.ko`.
    pub name: String,
    /// Its contents.
    pub elf: Vec<u8>,
}

impl Package {
    /// Finds the files below `root`.
    pub fn index(root: &Path) -> io::Result<Self> {
        let mut files = HashMap::new();
        let mut directories = vec![root.to_owned()];
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(directory)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    directories.push(entry.path());
                } else {
                    files.insert(
                        entry.file_name().to_string_lossy().replace('-', "_"),
                        entry.path(),
                    );
                }
            }
        }
        Ok(Self(files))
    }

    /// The kernel as a boot loader takes it.
    pub fn bzimage(&self) -> io::Result<Vec<u8>> {
        self.read_boot_file("vmlinuz")
    }

    /// The kernel's configuration.
    pub(crate) fn config(&self) -> io::Result<Vec<u8>> {
        self.read_boot_file("config")
    }

    /// Reads `/boot/KIND-VERSION`.
    fn read_boot_file(&self, kind: &str) -> io::Result<Vec<u8>> {
        let is_in_boot = |path: &Path| path.parent().is_some_and(|it| it.ends_with("boot"));
        let mut files = self.0.iter().filter(|(_, path)| is_in_boot(path));
        let file = files.find(|(name, _)| name.starts_with(kind));
        fs::read(file.ok_or_else(|| lacks(kind))?.1)
    }

    /// The kernel as an ELF file, which QEMU enters by PVH.
    pub(crate) fn vmlinux(&self) -> io::Result<Vec<u8>> {
        let image = self.bzimage()?;
        decompress(payload(&image).ok_or_else(|| lacks("whole bzImage"))?)
    }

    /// The modules `names` and their dependencies, each after all that it needs.
    pub fn modules(&self, names: &[&str]) -> io::Result<Vec<Module>> {
        let mut ordered = Vec::new();
        for name in names {
            self.add_module(name, &mut ordered)?;
        }
        Ok(ordered)
    }

    fn add_module(&self, name: &str, ordered: &mut Vec<Module>) -> io::Result<()> {
        let name = name.replace('-', "_");
        if ordered.iter().any(|module| module.name == name) {
            return Ok(());
        }
        let path = ["ko", "ko.xz", "ko.zst"]
            .iter()
            .find_map(|extension| self.0.get(&format!("{name}.{extension}")))
            .ok_or_else(|| lacks(&format!("module {name}")))?;
        let elf = lighten(decompress(&fs::read(path)?)?);
        for dependency in dependencies(&elf) {
            self.add_module(dependency, ordered)?;
        }
        ordered.push(Module { name, elf });
        Ok(())
    }
}

/// The compressed kernel in a bzImage, by the fields of Documentation/arch/x86/boot.rst.
fn payload(image: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    const SECTOR_BYTES: usize = 512;
    /// The kernel's build appends the uncompressed size.
    const TRAILER_BYTES: usize = 4;

    let field = |at| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let setup_bytes = (usize::from(*image.get(SETUP_SECTS)?) + 1) * SECTOR_BYTES;
    let length = field(PAYLOAD_LENGTH)?.checked_sub(TRAILER_BYTES)?;
    image
        .get(setup_bytes + field(PAYLOAD_OFFSET)?..)?
        .get(..length)
}

fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut plain = Vec::new();
    match bytes {
        [0x7f, b'E', b'L', b'F', ..] => plain.extend(bytes),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            lzma_rust2::XzReader::new(bytes, false).read_to_end(&mut plain)?;
        }
        _ => {
            zstd_decoder(bytes)?.read_to_end(&mut plain)?;
        }
    }
    Ok(plain)
}

fn zstd_decoder(bytes: &[u8]) -> io::Result<impl Read> {
    ruzstd::decoding::StreamingDecoder::new(bytes).map_err(io::Error::other)
}

/// Spares the emulated kernel two checks that would take half of its boot: of a module's signature,
/// since apt has checked the package's, and of its BTF, which only BPF programs read.
fn lighten(mut module: Vec<u8>) -> Vec<u8> {
    const SIGNATURE_MARK: &[u8] = b"~Module signature appended~\n";
    const BTF_SECTION: &[u8] = b"\0.BTF\0";
    const IGNORED_SECTION: &[u8] = b"\0.off\0";

    if module.ends_with(SIGNATURE_MARK) {
        module.truncate(module.len() - SIGNATURE_MARK.len());
    }
    // The table of section names comes last in the file.
    let name = module
        .windows(BTF_SECTION.len())
        .rposition(|bytes| bytes == BTF_SECTION);
    if let Some(at) = name {
        module.splice(at..at + BTF_SECTION.len(), IGNORED_SECTION.iter().copied());
    }
    module
}

/// The names in the `depends=` string of a module's `.modinfo` section.
fn dependencies(elf: &[u8]) -> impl Iterator<Item = &str> {
    elf.split(|&byte| byte == 0)
        .find_map(|text| str::from_utf8(text.strip_prefix(b"depends=")?).ok())
        .unwrap_or_default()
        .split_terminator(',')
}

fn lacks(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("the package has no {what}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn package_of(modules: &[(&str, &str)]) -> (tempfile::TempDir, Package) {
        let root = tempfile::tempdir().unwrap();
        for (name, depends) in modules {
            let elf = format!("\x7fELF\0depends={depends}\0");
            fs::write(root.path().join(format!("{name}.ko")), elf).unwrap();
        }
        let package = Package::index(root.path()).unwrap();
        (root, package)
    }

    #[test]
    fn each_module_comes_once_and_after_its_dependencies() {
        let (_root, package) = package_of(&[
            ("9pnet", ""),
            ("9p", "9pnet"),
            ("kvm", ""),
            ("kvm-amd", "kvm,9pnet"),
        ]);
        let modules = package.modules(&["9p", "kvm_amd"]).unwrap();
        let names = Vec::from_iter(modules.iter().map(|module| &module.name));
        assert_eq!(names, ["9pnet", "9p", "kvm", "kvm_amd"]);
    }

    #[test]
    fn a_missing_module_is_named() {
        let (_root, package) = package_of(&[("virtio_mmio", "virtio_ring")]);
        let error = package.modules(&["virtio_mmio"]).unwrap_err();
        assert!(error.to_string().contains("virtio_ring"));
    }

    #[test]
    fn a_damaged_bzimage_has_no_payload() {
        for image in [&[][..], &[0; 0x250], &[0xff; 0x1000]] {
            assert_eq!(payload(image), None);
        }
    }
}
