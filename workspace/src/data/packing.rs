//! The owner's side of a save: gathering a state's data files into packs.
//!
//! The state, the scratch directory and the packs all come from a monitor, and none is trusted.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::pack::{Builder, Index, MAX_PACKS, Packed};
use super::store::open_untrusted;
use super::{DataId, Source};
use crate::{Error, State};

/// What a file weighs besides its data, so that empty files count for something.
const FILE_WEIGHT_BYTES: u64 = 64;

/// Which of these earlier packs a snapshot of `state` should keep, as ascending indices.
///
/// A pack is left out if `state` needs less than half of it, or if [`MAX_PACKS`]` - 1` others
/// hold more that is needed. That leaves room for the one that [`write_pack`] makes.
pub fn choose_packs(state: &State, packs: &[BorrowedFd<'_>]) -> Result<Vec<usize>, Error> {
    let mut needed = needed_by(state)?;
    let mut worthy = Vec::new();
    for (position, index) in load(packs)?.iter().enumerate() {
        let weight = |it: &Packed| u128::from(it.footprint().allocated + FILE_WEIGHT_BYTES);
        let is_needed = |(id, _): &(&DataId, &Packed)| needed.contains_key(id);
        let live: u128 = index
            .0
            .iter()
            .filter(is_needed)
            .map(|it| weight(it.1))
            .sum();
        if live > 0 && live * 2 >= index.0.values().map(weight).sum() {
            needed.retain(|id, _| !index.0.contains_key(id));
            worthy.push((Reverse(live), position));
        }
    }
    worthy.sort_unstable();
    let best = worthy.into_iter().take(MAX_PACKS - 1);
    let mut chosen: Vec<_> = best.map(|(_, position)| position).collect();
    chosen.sort_unstable();
    Ok(chosen)
}

/// Writes to the empty file `output` a pack of every data file that `state` needs and `kept`
/// lacks, taken from `others` or from `scratch`. If there is none, it writes nothing and returns
/// false. The server must stay [sealed](crate::Server::seal) meanwhile. Nothing is synced.
pub fn write_pack(
    state: &State,
    scratch: BorrowedFd<'_>,
    kept: &[BorrowedFd<'_>],
    others: &[BorrowedFd<'_>],
    output: &File,
) -> Result<bool, Error> {
    let mut needed = needed_by(state)?;
    for index in load(kept)? {
        needed.retain(|id, size| {
            index
                .0
                .get(id)
                .is_none_or(|it| it.footprint().size != *size)
        });
    }
    if needed.is_empty() {
        return Ok(false);
    }
    let others = load(others)?;
    let mut builder = Builder::new(output);
    for (id, size) in needed {
        let source = match others.iter().find_map(|index| index.0.get(&id)) {
            Some(packed) => Source::Packed(packed.clone()),
            None => open_untrusted(scratch, id)?,
        };
        if source.footprint().map_err(Error::data)?.size != size {
            return Err(Error::DataMissing(id.0));
        }
        builder.add(id, size, &source)?;
    }
    builder.finish().map(|()| true)
}

/// The size of each data file.
fn needed_by(state: &State) -> Result<BTreeMap<DataId, u64>, Error> {
    state.validate()?;
    Ok(state.data().map(|(id, it)| (id, it.size)).collect())
}

fn load(packs: &[BorrowedFd<'_>]) -> Result<Vec<Index>, Error> {
    let load = |pack: &BorrowedFd<'_>| {
        Index::load(&Arc::new(pack.try_clone_to_owned().map_err(Error::Data)?))
    };
    packs.iter().map(load).collect()
}
