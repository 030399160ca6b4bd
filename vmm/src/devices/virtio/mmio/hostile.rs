//! What a driver that means harm can do to every queue of every device.

use vm_memory::{Bytes, GuestAddress};
use zerocopy::IntoBytes;

use super::*;
use crate::devices::virtio::buffers::MAX_SEGMENTS;
use crate::devices::virtio::driver::{
    Descriptor, Driver, NEXT, RAM_BYTES, SIZE, WRITE, offered, table, used,
};
use crate::devices::virtio::specimens::{
    balloon, block, block_on, entropy, fs, net, pmem, scratch_disk,
};
use crate::devices::virtio::vsock::Vsock;

const INDIRECT: u16 = 4;
const RAM_END: u64 = RAM_BYTES as u64;
/// The driver keeps nothing at these two.
const SPARE: u64 = 0x9000;
const INDIRECT_TABLE: u64 = 0x1_0000;

/// Calls `check` with a maker of each device, and with each queue that the device reads.
macro_rules! on_every_queue {
    ($check:ident) => {
        $check(pmem, 0);
        $check(entropy, 0);
        $check(block, 0);
        $check(scratch_disk, 0);
        (0..2).for_each(|queue| $check(fs, queue));
        (0..2).for_each(|queue| $check(|| net(None).0, queue));
        (0..2).for_each(|queue| $check(|| Vsock::new(None).unwrap(), queue));
        (0..4).for_each(|queue| $check(balloon, queue));
    };
}

/// A turn of work, in which the device has a reason to look at `queue`.
fn turn<D: Device>(driver: &mut Driver<D>, queue: usize) -> Work {
    if (D::NAME, queue) == (Vsock::NAME, 0) {
        let for_no_connection = [3u32, 0, 2, 0, 1, 1, 0, 0, 0, 0, 0];
        driver.offer(1, &[for_no_connection.as_bytes()], &[]);
    }
    driver.device.process().map_err(|it| it.violation)
}

fn present<D: Device>(driver: &mut Driver<D>, queue: usize, chain: &[Descriptor]) -> Work {
    for (index, descriptor) in (0..).zip(chain) {
        driver.describe(queue, index, *descriptor);
    }
    driver.publish(queue, 0);
    turn(driver, queue)
}

fn taken<D: Device>(driver: &Driver<D>, queue: usize) -> u16 {
    lock(&driver.device.inner).queues[queue].ring.next_avail()
}

fn assert_works<D: Device>(driver: &mut Driver<D>, queue: usize) {
    driver.offer(queue, &[&[0; 44]], &[64]);
    let outcome = turn(driver, queue).map(|()| taken(driver, queue));
    assert_eq!(outcome, Ok(1), "{} {queue}", D::NAME);
}

#[test]
fn a_chain_that_loops_or_leaves_its_table_or_ram_fails_the_device() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let link = |next| (SPARE, 64, WRITE | NEXT, next);
        let cases: [(&[Descriptor], _); 7] = [
            (&[link(0)], Violation::Chain),
            (&[link(1), link(2), link(1)], Violation::Chain),
            (&[link(SIZE)], Violation::Chain),
            (&[(RAM_END - 2, 64, WRITE, 0)], Violation::Address),
            (&[(RAM_END, 64, 0, 0)], Violation::Address),
            (&[(SPARE, u32::MAX, 0, 0)], Violation::Address),
            (&[(u64::MAX, u32::MAX, WRITE, 0)], Violation::Address),
        ];
        let mut driver = Driver::cold(make());
        for (chain, violation) in cases {
            driver.start();
            let outcome = present(&mut driver, queue, chain);
            assert_eq!(outcome, Err(violation), "{} {queue} {chain:?}", D::NAME);
        }
    }
    on_every_queue!(check);
}

#[test]
fn an_indirect_table_is_held_to_the_same_rules() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let run = |count, len| Vec::from_iter((1..=count).map(|next| (0, len, NEXT, next)));
        let ended = |run: Vec<Descriptor>| [run, vec![(0, 1, 0, 0)]].concat();
        let tables = [
            vec![(SPARE, 64, NEXT, 0)],
            vec![(SPARE, 64, NEXT, 1)],
            vec![(INDIRECT_TABLE, 16, INDIRECT, 0)],
            ended(run(MAX_SEGMENTS as u16, 1)),
            // Together they have more than 4 GiB.
            ended(run(300, RAM_BYTES as u32)),
        ];
        let mut driver = Driver::cold(make());
        let mut refuses = |address, len, entries: &[Descriptor]| {
            driver.start();
            for (at, entry) in (INDIRECT_TABLE..).step_by(16).zip(entries) {
                driver.describe_at(at, *entry);
            }
            let outcome = present(&mut driver, queue, &[(address, len, INDIRECT, 0)]);
            assert_eq!(outcome, Err(Violation::Chain), "{} {queue} {len}", D::NAME);
        };
        for entries in tables {
            refuses(INDIRECT_TABLE, 16 * entries.len() as u32, &entries);
        }
        for (address, len) in [(SPARE, 0), (SPARE, 17), (RAM_END, 16), (0, u32::MAX - 15)] {
            refuses(address, len, &[]);
        }
    }
    on_every_queue!(check);
}

#[test]
fn rings_that_lie_fail_the_device() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let mut driver = Driver::new(make());
        driver.publish(queue, SIZE);
        assert_eq!(turn(&mut driver, queue), Err(Violation::Chain));

        driver.start();
        driver.store(offered(queue) + 2, SIZE + 1);
        assert_eq!(turn(&mut driver, queue), Err(Violation::Ring));

        for ring in [
            VIRTIO_MMIO_QUEUE_DESC_LOW,
            VIRTIO_MMIO_QUEUE_AVAIL_LOW,
            VIRTIO_MMIO_QUEUE_USED_LOW,
        ] {
            for (register, value) in [
                (VIRTIO_MMIO_STATUS, 0),
                (VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1),
                (VIRTIO_MMIO_DRIVER_FEATURES, 1),
                (VIRTIO_MMIO_QUEUE_SEL, queue as u32),
                (ring, RAM_END as u32 - 16),
                (VIRTIO_MMIO_QUEUE_READY, 1),
            ] {
                driver.write(register, value).unwrap();
            }
            let refusal = driver.write(VIRTIO_MMIO_STATUS, 15).unwrap_err();
            assert_eq!(refusal.violation, Violation::Ring);
            assert!(!driver.device.is_live());
        }
    }
    on_every_queue!(check);
}

/// None of these breaks a rule of the queue's. A device may serve them or fail.
#[test]
fn buffers_that_are_empty_huge_or_lie_over_each_other_or_the_rings_harm_only_the_guest() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let mut driver = Driver::cold(make());
        for (address, len) in [
            (SPARE, 0),
            (SPARE, 513),
            (table(queue), 0x1000),
            (offered(queue), 64),
            (used(queue), 64),
            (0, RAM_BYTES as u32),
        ] {
            let part = |flags, next| (address, len, flags, next);
            let chain = [
                part(NEXT, 1),
                part(WRITE | NEXT, 2),
                part(NEXT, 3),
                part(WRITE, 0),
            ];
            driver.start();
            let _ = present(&mut driver, queue, &chain).and(turn(&mut driver, queue));
            driver.start();
            assert_works(&mut driver, queue);
        }
    }
    on_every_queue!(check);
}

#[test]
fn a_buffer_with_no_room_for_the_answer_fails_the_device() {
    fn check<D: Device>(device: D, queue: usize, flags: u16) {
        let outcome = present(&mut Driver::new(device), queue, &[(SPARE, 3, flags, 0)]);
        assert_eq!(outcome, Err(Violation::ShortBuffer), "{}", D::NAME);
    }
    check(pmem(), 0, WRITE);
    check(block(), 0, WRITE);
    check(scratch_disk(), 0, WRITE);
    check(net(None).0, 0, WRITE);
    check(Vsock::new(None).unwrap(), 0, WRITE);
    check(Vsock::new(None).unwrap(), 1, 0);
}

#[test]
fn after_a_reset_in_mid_request_the_guests_memory_is_its_own_again() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let mut driver = Driver::new(make());
        // The device may hold the first request, and has not seen the second.
        driver.offer(queue, &[&[0; 44]], &[513]);
        turn(&mut driver, queue).unwrap();
        driver.offer(queue, &[&[0; 44]], &[513]);
        driver.write(VIRTIO_MMIO_STATUS, 0).unwrap();

        let (reused, mut after) = (vec![0xa5; RAM_BYTES / 4], vec![0; RAM_BYTES / 4]);
        driver.memory.write_slice(&reused, GuestAddress(0)).unwrap();
        driver.device.process().unwrap();
        driver.device.pause().unwrap();
        driver.device.resume();
        (driver.memory.read_slice(&mut after, GuestAddress(0))).unwrap();
        assert!(after == reused, "{} {queue}", D::NAME);

        driver.start();
        driver.device.pause().unwrap();
        assert_eq!((taken(&driver, queue), driver.take(queue)), (0, None));
        driver.device.resume();
        assert_works(&mut driver, queue);
    }
    on_every_queue!(check);

    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(1 << 20).unwrap();
    let overlapping = || block_on(disk.path(), false, true);
    check(|| overlapping().unwrap_or_else(block), 0);
}

#[test]
fn nonsense_in_the_registers_of_a_live_device_changes_none_of_its_queues() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let mut driver = Driver::new(make());
        for (offset, width) in (0..0x140).flat_map(|at| [1, 2, 4, 8].map(|width| (at, width))) {
            for value in [1, 3, u64::MAX] {
                driver.write(VIRTIO_MMIO_QUEUE_SEL, queue as u32).unwrap();
                let mut bytes = value.to_le_bytes();
                driver.device.write(offset, &bytes[..width]).unwrap();
                driver.device.read(offset, &mut bytes[..width]);
            }
        }
        assert_works(&mut driver, queue);
    }
    on_every_queue!(check);
}

#[test]
fn a_buffer_that_is_offered_again_and_again_is_held_no_more_often_than_the_ring_has_places() {
    fn check<D: Device>(make: impl Fn() -> D, queue: usize) {
        let mut driver = Driver::new(make());
        let chain = [(SPARE, 44, NEXT, 1), (SPARE + 64, 45, WRITE, 0)];
        for _ in 0..10 * SIZE {
            let _ = present(&mut driver, queue, &chain);
        }
        let ring = &lock(&driver.device.inner).queues[queue].ring;
        let held = ring.next_avail() - ring.next_used();
        assert!(held <= SIZE, "{} {queue} holds {held}", D::NAME);
    }
    on_every_queue!(check);
}
