//! The choice of seccomp filters.

use std::collections::BTreeMap;
use std::path::Path;

use keiki_vmm::standalone::{CustomFilters, Seccomp};

use crate::args::Args;
use crate::config::read_bounded;
use crate::error::{Context, Result, refuse};

/// The kernel's limit on a filter.
const MAX_INSTRUCTIONS: usize = 4096;
/// Room for three of those.
const MAX_FILE_BYTES: u64 = 100_000;

pub(crate) fn choose(args: &Args) -> Result<Seccomp> {
    Ok(match &args.seccomp_filter {
        Some(path) => Seccomp::custom(&read(path)?)?,
        None if args.no_seccomp => Seccomp::off(),
        None => Seccomp::standard()?,
    })
}

/// Reads the output of Firecracker 1.16's `seccompiler-bin`: a map from threads to programs.
fn read(path: &Path) -> Result<CustomFilters> {
    let named: BTreeMap<String, Vec<u64>> =
        bitcode::deserialize(&read_bounded(path, MAX_FILE_BYTES)?).cannot(format_args!(
            "read {path:?} as the output of seccompiler-bin 1.16"
        ))?;
    let mut named = BTreeMap::from_iter(
        named
            .into_iter()
            .map(|(name, it)| (name.to_lowercase(), it)),
    );
    let mut take = |name| match named.remove(name) {
        Some(program) if program.len() <= MAX_INSTRUCTIONS => Ok(program),
        Some(_) => {
            refuse!("the {name} filter of {path:?} has more than {MAX_INSTRUCTIONS} instructions")
        }
        None => refuse!("{path:?} has no filter for the {name} thread"),
    };
    let filters = CustomFilters {
        main: take("vmm")?,
        vcpu: take("vcpu")?,
        api: take("api")?,
    };
    match named.keys().next() {
        Some(other) => {
            refuse!("{path:?} has a filter for {other:?}; the threads are vmm, api and vcpu")
        }
        None => Ok(filters),
    }
}
