use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use keiki_snapshot::{LiveDisk, MAX_LAYERS, Part, Stack};
use proptest::prelude::*;
use virtio_bindings::virtio_blk::*;
use zerocopy::IntoBytes;

use super::*;
use crate::devices::virtio::block::{Layers, MIN_DISK_BYTES};
use crate::devices::virtio::driver::Driver;
use crate::devices::virtio::mmio::Transport;

const OK: u8 = VIRTIO_BLK_S_OK as u8;
const FAILED: u8 = VIRTIO_BLK_S_IOERR as u8;
const UNSUPPORTED: u8 = VIRTIO_BLK_S_UNSUPP as u8;
const SECTORS: u64 = MIN_DISK_BYTES / SECTOR_BYTES;
/// The tests keep to so many blocks.
const BLOCKS: usize = 24;

/// A guest and its monitor's owner.
struct Rig {
    driver: Driver<ScratchDisk>,
    stack: Stack,
    top: File,
}

fn store(stack: &Stack, top: &File) -> Store {
    let files = stack.files().map(|it| it.try_clone().unwrap()).collect();
    (Layers::new(stack.map(), files).unwrap()).beneath(top.try_clone().unwrap())
}

impl Rig {
    /// Blocks 2 to 9 start out full of ones.
    fn new(top: File) -> Self {
        let image = tempfile::tempfile().unwrap();
        image.set_len(MIN_DISK_BYTES).unwrap();
        (image.write_all_at(&[1; 8 * PAGE_SIZE], 2 * PAGE_SIZE as u64)).unwrap();
        let stack = Stack::of_image(image).unwrap();
        let driver = Driver::new(ScratchDisk::new(store(&stack, &top)));
        Self { driver, stack, top }
    }

    fn ask(&mut self, kind: u32, sector: u64, data: &[u8], room: usize) -> Option<Vec<u8>> {
        let header = [u64::from(kind), sector];
        let room = room as u32;
        (self.driver).offer(
            0,
            &[header.as_bytes(), data],
            &[room / 3, room - room / 3, 1],
        );
        self.driver.device.process().unwrap();
        self.driver.take(0)
    }

    fn write(&mut self, blocks: Range<usize>, value: u8) -> Option<Vec<u8>> {
        let data = vec![value; blocks.len() * PAGE_SIZE];
        let sector = blocks.start as u64 * BLOCK_SECTORS;
        self.ask(VIRTIO_BLK_T_OUT, sector, &data, 0)
    }

    fn erase(&mut self, kind: u32, sector: u64, sectors: u64, flags: u64) -> u8 {
        let range = [sector, sectors | flags << 32];
        self.ask(kind, 0, range.as_bytes(), 0).unwrap()[0]
    }

    /// The byte that fills each of `blocks`.
    fn read(&mut self, blocks: Range<usize>) -> Vec<u8> {
        let (sector, len) = (
            blocks.start as u64 * BLOCK_SECTORS,
            blocks.len() * PAGE_SIZE,
        );
        let mut bytes = self.ask(VIRTIO_BLK_T_IN, sector, &[], len).unwrap();
        assert_eq!(bytes.pop(), Some(OK));
        let blocks = bytes.chunks(PAGE_SIZE);
        assert!(blocks.clone().all(|it| it == [it[0]; PAGE_SIZE]));
        blocks.map(|it| it[0]).collect()
    }

    fn snapshot(&mut self) {
        let changes = self.driver.device.with(ScratchDisk::seal);
        let live = LiveDisk::new(&self.stack, &self.top, changes).unwrap();
        let (mut stack, needs_more) = live.foundation(false);
        if needs_more {
            let file = tempfile::tempfile().unwrap();
            let layer = live.write_layer(&stack, &file).unwrap();
            stack.push(layer, Part::unnamed(file)).unwrap();
        }
        (self.stack, self.top) = (stack, tempfile::tempfile().unwrap());
        let store = store(&self.stack, &self.top);
        self.driver.device.with(|it| it.unseal(Some(store)));
    }
}

fn rig() -> Rig {
    Rig::new(tempfile::tempfile().unwrap())
}

#[test]
fn a_discard_gives_the_space_back() {
    let mut rig = rig();
    rig.write(0..BLOCKS, 7).unwrap();
    assert!(rig.top.metadata().unwrap().blocks() >= BLOCKS as u64 * BLOCK_SECTORS);
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, 0, SECTORS, 0), OK);
    assert_eq!(rig.top.metadata().unwrap().blocks(), 0);
}

#[test]
fn a_request_that_is_not_for_whole_blocks_of_the_disk_changes_nothing() {
    let mut rig = rig();
    for (sector, sectors) in [(16, 0), (16, 1), (17, 8), (SECTORS - 8, 16), (!7, 8)] {
        let data = vec![7; (sectors * SECTOR_BYTES) as usize];
        assert_eq!(
            rig.ask(VIRTIO_BLK_T_OUT, sector, &data, 0).unwrap(),
            [FAILED]
        );
        let read = rig.ask(VIRTIO_BLK_T_IN, sector, &[], data.len()).unwrap();
        assert_eq!(read.last(), Some(&FAILED));
        assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, sector, sectors, 0), FAILED);
    }
    assert_eq!(rig.erase(VIRTIO_BLK_T_DISCARD, 16, 8, 1), UNSUPPORTED);
    assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, 16, 8, 2), UNSUPPORTED);
    let two_ranges = [16u64, 8, 32, 8];
    let status = rig.ask(VIRTIO_BLK_T_DISCARD, 0, two_ranges.as_bytes(), 0);
    assert_eq!(status.unwrap(), [UNSUPPORTED]);
    assert_eq!(rig.driver.device.with(ScratchDisk::seal), Layer::default());
    assert_eq!(rig.top.metadata().unwrap().len(), 0);
}

#[test]
fn a_full_host_fails_the_write_and_loses_nothing() {
    let mut rig = Rig::new(File::options().write(true).open("/dev/full").unwrap());
    assert_eq!(rig.write(1..3, 7).unwrap(), [FAILED]);
    assert_eq!(rig.read(1..3), [0, 1]);
}

#[test]
fn a_request_waits_while_the_disk_is_sealed() {
    let mut rig = rig();
    rig.driver.device.with(ScratchDisk::seal);
    assert_eq!(rig.write(2..3, 7), None);
    assert_eq!(rig.top.metadata().unwrap().len(), 0);
    rig.driver.device.with(|it| it.unseal(None));
    rig.driver.device.process().unwrap();
    assert_eq!(rig.driver.take(0).unwrap(), [OK]);
    assert_eq!(rig.read(1..4), [0, 7, 1]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..crate::seeded() })]

    #[test]
    fn the_disk_reads_as_it_was_written_across_any_number_of_snapshots(
        steps in prop::collection::vec((0..5u8, 0..BLOCKS, 1..8usize, 2..=255u8), 80),
    ) {
        let (mut rig, mut model) = (rig(), [0; BLOCKS]);
        model[2..10].fill(1);
        for (kind, start, len, value) in steps {
            let blocks = start..BLOCKS.min(start + len);
            match kind {
                0 | 1 => {
                    prop_assert_eq!(rig.write(blocks.clone(), value).unwrap(), [OK]);
                    model[blocks].fill(value);
                }
                2 => {
                    let [sector, count] = [start, blocks.len()].map(|it| it as u64 * BLOCK_SECTORS);
                    prop_assert_eq!(rig.erase(VIRTIO_BLK_T_WRITE_ZEROES, sector, count, 1), OK);
                    model[blocks].fill(0);
                }
                _ => rig.snapshot(),
            }
            let from = usize::from(value) % 3;
            prop_assert_eq!(rig.read(from..BLOCKS), &model[from..]);
            prop_assert!(rig.stack.map().layers.len() <= MAX_LAYERS);
        }
    }
}
