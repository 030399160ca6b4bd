//! Saving, capturing and rewinding RAM in which no guest runs.

#![expect(unsafe_code, reason = "only the test's thread uses the memory")]

use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::*;

fn pagemap() -> File {
    File::open("/proc/self/pagemap").unwrap()
}

fn restore(pages: usize, layers: &[&(Layer, File)]) -> Memory {
    let image = tempfile::tempfile().unwrap();
    image.set_len(PAGE_SIZE as u64).unwrap();
    let (map, files) = stack(pages, layers);
    Memory::layered(&map, &files, &[image]).unwrap()
}

fn stack(pages: usize, layers: &[&(Layer, File)]) -> (MemoryMap, Vec<File>) {
    let files = layers.iter().map(|it| it.1.try_clone().unwrap()).collect();
    let layers = layers.iter().map(|it| it.0.clone()).collect();
    (MemoryMap { pages, layers }, files)
}

fn save(memory: &Memory, also: &PageSet) -> (Layer, File) {
    let file = tempfile::tempfile().unwrap();
    // SAFETY: only this thread uses the memory.
    let layer = unsafe { memory.write_layer(&file, &pagemap(), also) };
    (layer.unwrap(), file)
}

#[test]
fn layers_come_back_on_both_sides_of_the_hole() {
    let pages = 4 * layout::GIB / PAGE_SIZE;
    let places = [0x5000, 0xbfff_f000, 0x1_0000_0000, 0x1_3fff_f000].map(GuestAddress);
    let values = |memory: &Memory| places.map(|at| memory.ram.guest().read_obj::<u8>(at).unwrap());

    let booted = restore(pages, &[]);
    for (at, value) in places.iter().zip(1u8..) {
        booted.ram.guest().write_obj(value, *at).unwrap();
    }
    let base = save(&booted, &PageSet::default());

    let clone = restore(pages, &[&base]);
    assert_eq!(values(&clone), [1, 2, 3, 4]);
    clone.ram.guest().write_obj(0u8, places[0]).unwrap();
    clone.ram.guest().write_obj(9u8, places[3]).unwrap();
    let diff = save(&clone, &PageSet::default());
    assert_eq!((diff.0.data.len(), diff.0.zero.len()), (1, 1));

    assert_eq!(values(&restore(pages, &[&base, &diff])), [0, 2, 3, 9]);
    let whole = save(&clone, &base.0.data);
    assert_eq!(values(&restore(pages, &[&whole])), [0, 2, 3, 9]);
    let mut stored = [0];
    base.1.read_exact_at(&mut stored, places[0].0).unwrap();
    assert_eq!(stored, [1], "a clone's writes are its own");
}

const PAGES: usize = 4 * FEW_PAGES;

/// Sets the first byte of each of `pages`.
fn mark(memory: &Memory, pages: impl IntoIterator<Item = usize>, value: u8) {
    for page in pages {
        let at = GuestAddress((page * PAGE_SIZE) as u64);
        memory.ram.guest().write_obj(value, at).unwrap();
    }
}

fn marks(memory: &Memory) -> Vec<u8> {
    let places = (0..PAGES).map(|page| GuestAddress((page * PAGE_SIZE) as u64));
    places
        .map(|at| memory.ram.guest().read_obj(at).unwrap())
        .collect()
}

#[test]
fn a_capture_holds_what_changed_after_it_was_staged_and_a_rewind_brings_it_back() {
    for (before, after) in [(8, 8), (8, 2 * FEW_PAGES), (2 * FEW_PAGES, 8)] {
        let booted = restore(PAGES, &[]);
        mark(&booted, 0..1000, 1);
        let base = save(&booted, &PageSet::default());
        let memory = restore(PAGES, &[&base]);
        mark(&memory, [10, 14].into_iter().chain(990..990 + before), 2);

        let file = tempfile::tempfile().unwrap();
        file.set_len(memory.ram.len() as u64).unwrap();
        let expected = Layer::cover(&memory.changed(&pagemap()).unwrap());
        let (theirs, none) = (file.try_clone().unwrap(), PageSet::default());
        let stage = memory.stage(theirs, &expected, none, &pagemap()).unwrap();
        mark(&memory, [12, 500, 504], 3);
        // SAFETY: only this thread uses the memory.
        let (layer, is_mapped) = unsafe { memory.capture(&stage, &pagemap()) }.unwrap();
        assert_eq!(is_mapped, before > FEW_PAGES);
        let differences = if is_mapped {
            PageSet::default()
        } else {
            layer.data.clone()
        };
        let captured = (layer, file);
        let saved = marks(&restore(PAGES, &[&base, &captured]));
        assert_eq!(saved[9..15], [1, 2, 1, 3, 1, 2]);
        assert_eq!(saved[499..506], [1, 3, 1, 1, 1, 3, 1]);

        mark(
            &memory,
            [11, 12, 700, PAGES - 1].into_iter().chain(995..995 + after),
            4,
        );
        let (map, files) = stack(PAGES, &[&base, &captured]);
        let target = Target {
            map: &map,
            files: &files,
            differences: &differences,
            is_recent: false,
        };
        // SAFETY: only this thread uses the memory.
        let is_mapped = unsafe { memory.rewind(&target, &pagemap()) }.unwrap();
        assert_eq!(is_mapped, after > FEW_PAGES);
        assert!(marks(&memory) == saved);
    }
}

#[test]
fn both_ways_of_finding_changed_pages_agree() {
    let booted = restore(PAGES, &[]);
    mark(&booted, 0..PAGES / 2, 1);
    let memory = restore(PAGES, &[&save(&booted, &PageSet::default())]);
    mark(&memory, (0..PAGES).step_by(3), 2);
    marks(&memory);
    let read = Pages::of(&memory.ram.mapping, &pagemap()).unwrap().private;
    assert!(read.runs().len() > 2000);
    assert_eq!(memory.changed(&pagemap()).unwrap(), read);
}

fn give_back(memory: &Memory, pages: std::ops::Range<usize>) {
    let bytes = byte_range(&pages);
    let slice = (memory.ram.guest()).get_slice(GuestAddress(bytes.start as u64), bytes.len());
    memory.ram.discard(&slice.unwrap());
}

#[test]
fn a_rewind_brings_back_pages_that_were_given_back_after_the_snapshot() {
    let booted = restore(PAGES, &[]);
    mark(&booted, 0..1000, 1);
    let base = save(&booted, &PageSet::default());
    let memory = restore(PAGES, &[&base]);
    mark(&memory, 900..1100, 2);
    let recent = save(&memory, &PageSet::default());
    let (map, files) = stack(PAGES, &[&base, &recent]);
    let target = Target {
        map: &map,
        files: &files,
        differences: &recent.0.data,
        is_recent: true,
    };
    for freed in [896..1024, 1030..1031] {
        give_back(&memory, freed);
        // SAFETY: only this thread uses the memory.
        unsafe { memory.rewind(&target, &pagemap()) }.unwrap();
        assert!(memory.free(&pagemap()).unwrap().is_empty());
        let mark_at = |page| GuestAddress((page * PAGE_SIZE) as u64);
        let value = |page| memory.ram.guest().read_obj::<u8>(mark_at(page)).unwrap();
        assert_eq!([899, 900, 1000, 1030, 1099].map(value), [1, 2, 2, 2, 2]);
    }
}

#[test]
fn only_pages_that_were_given_back_and_not_written_since_are_free() {
    let booted = restore(PAGES, &[]);
    mark(&booted, 0..1000, 1);
    let memory = restore(PAGES, &[&save(&booted, &PageSet::default())]);
    mark(&memory, 0..1000, 2);
    give_back(&memory, 100..600);
    mark(&memory, [300], 3);
    let free = PageSet::from_iter([128..300, 301..512]);
    assert_eq!(memory.free(&pagemap()).unwrap(), free);
    assert_eq!(memory.private_pages(&pagemap()).unwrap(), 501);
}
