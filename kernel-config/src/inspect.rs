//! Finds out how a user's own kernel was configured.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use keiki_toolchain::{IoContext, Job, Tool};
use memchr::memmem;

use crate::Error;
use crate::config::Config;

const ELF_MAGIC: &[u8] = b"\x7fELF";

// Fields of a bzImage's header, from the kernel's Documentation/arch/x86/boot.rst.
const SETUP_SECTORS_AT: usize = 0x1f1;
const MAGIC_AT: usize = 0x202;
const PAYLOAD_OFFSET_AT: usize = 0x248;
const PAYLOAD_LENGTH_AT: usize = 0x24c;
const BZIMAGE_MAGIC: &[u8] = b"HdrS";
const SECTOR_BYTES: usize = 512;
/// Every format but gzip, which has such a field of its own, is followed by the unpacked size.
const SIZE_TRAILER_BYTES: usize = 4;

/// `CONFIG_IKCONFIG` puts the gzipped configuration between these.
const IKCONFIG_START: &[u8] = b"IKCFG_ST";
const IKCONFIG_END: &[u8] = b"IKCFG_ED";

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const GZIP: Tool = Tool::new("gzip", "gzip");
const OTHER_FORMATS: [(&[u8], Tool); 6] = [
    (b"BZh", Tool::new("bzip2", "bzip2")),
    (b"\x02\x21\x4c\x18", Tool::new("lz4", "lz4")),
    (b"\x5d\0\0", Tool::new("xz", "xz-utils")),
    (b"\x89LZO", Tool::new("lzop", "lzop")),
    (b"\xfd7zXZ", Tool::new("xz", "xz-utils")),
    (b"\x28\xb5\x2f\xfd", Tool::new("zstd", "zstd")),
];

/// The options in [`REQUIRED`](crate::REQUIRED) that a kernel does not have built in, or `None` if
/// its configuration cannot be found.
///
/// `kernel_file` is an ELF `vmlinux` or a bzImage. Its configuration is the one embedded in it, or
/// else a file beside it: `FILE.config`, or `config-VERSION` for a kernel named `NAME-VERSION`.
pub fn missing_options(kernel_file: &Path) -> Result<Option<Vec<String>>, Error> {
    let config = match embedded_config(kernel_file) {
        Ok(Some(config)) => Some(config),
        Ok(None) => config_beside(kernel_file),
        Err(error @ Error::Toolchain(keiki_toolchain::Error::Missing { .. })) => {
            Some(config_beside(kernel_file).ok_or(error)?)
        }
        Err(error) => return Err(error),
    };
    Ok(config.map(|text| Config::parse(&text).missing()))
}

fn embedded_config(kernel_file: &Path) -> Result<Option<String>, Error> {
    let not_a_kernel = || Error::NotAKernel(kernel_file.to_owned());
    // A device or a pipe might never end.
    if !kernel_file
        .metadata()
        .cannot("read", kernel_file)?
        .is_file()
    {
        return Err(not_a_kernel());
    }
    let file = fs::read(kernel_file).cannot("read", kernel_file)?;
    let elf = if file.starts_with(ELF_MAGIC) {
        file
    } else {
        let payload = bzimage_payload(&file).ok_or_else(not_a_kernel)?;
        let Some((tool, packed)) = recognise(payload) else {
            return Ok(None);
        };
        decompress(tool, packed)?
    };
    let Some(packed) = ikconfig(&elf) else {
        return Ok(None);
    };
    let text = decompress(GZIP, packed)?;
    Ok(Some(String::from_utf8_lossy(&text).into_owned()))
}

/// The compressed `vmlinux` in a bzImage.
fn bzimage_payload(file: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| {
        let bytes = file.get(at..)?.first_chunk()?;
        usize::try_from(u32::from_le_bytes(*bytes)).ok()
    };
    if !file.get(MAGIC_AT..)?.starts_with(BZIMAGE_MAGIC) {
        return None;
    }
    let sectors = 1 + usize::from(*file.get(SETUP_SECTORS_AT)?);
    let start = sectors * SECTOR_BYTES + field(PAYLOAD_OFFSET_AT)?;
    file.get(start..)?.get(..field(PAYLOAD_LENGTH_AT)?)
}

/// The tool that unpacks a payload, and the part of the payload to give it.
fn recognise(payload: &[u8]) -> Option<(Tool, &[u8])> {
    if payload.starts_with(GZIP_MAGIC) {
        return Some((GZIP, payload));
    }
    let (packed, _) = payload.split_last_chunk::<SIZE_TRAILER_BYTES>()?;
    let mut formats = OTHER_FORMATS.into_iter();
    formats.find_map(|(magic, tool)| packed.starts_with(magic).then_some((tool, packed)))
}

fn ikconfig(elf: &[u8]) -> Option<&[u8]> {
    let marker = memmem::find(elf, &[IKCONFIG_START, GZIP_MAGIC].concat())?;
    let rest = elf.get(marker + IKCONFIG_START.len()..)?;
    rest.get(..memmem::find(rest, IKCONFIG_END)?)
}

fn decompress(tool: Tool, packed: &[u8]) -> Result<Vec<u8>, Error> {
    let input = tempfile::tempfile()
        .and_then(|mut file| {
            file.write_all(packed)?;
            file.rewind().map(|()| file)
        })
        .cannot("write to", std::env::temp_dir())?;
    let call = tool.call().args(["-d", "-c"]).stdin(input);
    Ok(call.output(&Job::unattended())?)
}

/// Looks beside the path as given, and then beside what it links to, as `/boot/vmlinuz` does.
fn config_beside(kernel_file: &Path) -> Option<String> {
    [
        Some(kernel_file.to_owned()),
        kernel_file.canonicalize().ok(),
    ]
    .into_iter()
    .flatten()
    .flat_map(|path| config_paths(&path))
    .find_map(|path| fs::read_to_string(path).ok())
}

fn config_paths(kernel_file: &Path) -> Vec<PathBuf> {
    let name = kernel_file
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let mut paths = vec![kernel_file.with_added_extension("config")];
    if let Some((_, version)) = name.split_once('-') {
        paths.push(kernel_file.with_file_name(format!("config-{version}")));
    }
    paths
}
