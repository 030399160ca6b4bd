//! The state file of a snapshot.
//!
//! ```text
//! "keikivmm"  version: u32  length: u32  the description, as JSON  the machine's state  XXH3: u64
//! ```
//!
//! Numbers are little-endian. The length is the description's, and the sum covers all before it.

use std::path::Path;

use keiki_vmm::standalone::CpuTemplate;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::config::{Config, read_bounded};
use crate::error::{Context, Result, refuse};

pub(crate) const FORMAT_VERSION: u32 = 1;
const MAGIC: &[u8] = b"keikivmm";
/// Room for shared directories of millions of files.
const MAX_BYTES: u64 = 256 << 20;
/// The end of the number with which Firecracker's state files start, on every architecture.
const FIRECRACKER_MAGIC: [u8; 4] = 0x0710_1984_u32.to_le_bytes();
/// Its place differs between releases.
const FIRECRACKER_MAGIC_RANGE: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    pub(super) config: Config,
    pub(super) cpu_template: CpuTemplate,
}

pub(super) fn encode(description: &Description, state: &[u8]) -> Result<Vec<u8>> {
    let json = serde_json::to_vec(description).cannot("describe the machine")?;
    let mut bytes = [
        MAGIC,
        &FORMAT_VERSION.to_le_bytes(),
        &(json.len() as u32).to_le_bytes(),
        &json,
        state,
    ]
    .concat();
    bytes.extend(xxh3_64(&bytes).to_le_bytes());
    if bytes.len() as u64 > MAX_BYTES {
        refuse!("the machine's state takes more than {MAX_BYTES} bytes");
    }
    Ok(bytes)
}

/// The version, and the rest.
fn header<'a>(path: &Path, bytes: &'a [u8]) -> Result<(u32, &'a [u8])> {
    if let Some((version, rest)) = bytes
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
    {
        return Ok((u32::from_le_bytes(*version), rest));
    }
    if bytes
        .windows(FIRECRACKER_MAGIC.len())
        .take(FIRECRACKER_MAGIC_RANGE)
        .any(|it| it == FIRECRACKER_MAGIC)
    {
        refuse!(
            "{path:?} is a snapshot that Firecracker wrote, which only Firecracker can load; boot the \
             guest under keiki-vmm and take a new one"
        );
    }
    refuse!("{path:?} is not the state file of a keiki-vmm snapshot")
}

pub(crate) fn format_version(path: &Path) -> Result<u32> {
    Ok(header(path, &contents(path)?)?.0)
}

fn contents(path: &Path) -> Result<Vec<u8>> {
    // Opening a FIFO would wait for a writer.
    if !path.metadata().cannot_at("read", path)?.is_file() {
        refuse!("{path:?} is not a file");
    }
    read_bounded(path, MAX_BYTES)
}

pub(super) fn read(path: &Path) -> Result<(Description, Vec<u8>)> {
    let bytes = contents(path)?;
    let (version, rest) = header(path, &bytes)?;
    if version != FORMAT_VERSION {
        refuse!(
            "{path:?} has format {version}, and this keiki-vmm reads {FORMAT_VERSION}; upgrade keiki"
        );
    }
    let parts = || {
        let (covered, sum) = bytes.split_last_chunk()?;
        let (length, rest) = rest.split_last_chunk::<8>()?.0.split_first_chunk()?;
        rest.split_at_checked(u32::from_le_bytes(*length) as usize)
            .filter(|_| xxh3_64(covered) == u64::from_le_bytes(*sum))
    };
    let Some((json, state)) = parts() else {
        refuse!("{path:?} is damaged or cut short");
    };
    Ok((
        serde_json::from_slice(json).cannot_at("read", path)?,
        state.into(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_of_format_1_is_read() {
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/formats/1");
        let (description, state) = read(&stored.join("keiki-vmm.snapshot")).unwrap();
        assert_eq!(description.config.network_interfaces[0].iface_id, "eth0");
        assert!(state == std::fs::read(stored.join("standalone.state")).unwrap());
    }

    #[test]
    fn a_file_that_is_cut_altered_newer_or_firecrackers_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let load = |bytes: &[u8]| {
            std::fs::write(&file, bytes).unwrap();
            read(file.path())
                .map(|(_, state)| state)
                .map_err(|it| it.to_string())
        };
        let description = Description {
            config: Config::default(),
            cpu_template: CpuTemplate::default(),
        };
        let sound = encode(&description, b"state").unwrap();
        assert_eq!(load(&sound).unwrap(), b"state");
        for len in 0..sound.len() {
            let mut altered = sound.clone();
            altered[len] ^= 2;
            assert!(load(&sound[..len]).is_err() && load(&altered).is_err());
        }
        assert!(
            load(b"keikivmm\x02\0\0\0")
                .unwrap_err()
                .contains("format 2")
        );
        let theirs = [&[0][..], &0x0710_1984_8664_0000_u64.to_le_bytes()].concat();
        assert!(load(&theirs).unwrap_err().contains("Firecracker wrote"));
    }
}
