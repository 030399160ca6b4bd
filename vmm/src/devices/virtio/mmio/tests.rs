use proptest::prelude::*;
use vm_memory::GuestAddress;

use super::*;
use crate::devices::virtio::driver::{Driver, SIZE, used};
use crate::devices::virtio::pmem::Pmem;
use crate::devices::virtio::specimens::{balloon, block, entropy, fs, net, pmem};
use crate::devices::virtio::vsock::Vsock;

#[test]
fn a_request_is_completed_with_one_interrupt() {
    let mut driver = Driver::new(pmem());
    assert_eq!(driver.read(VIRTIO_MMIO_CONFIG + 8), 2 << 20);
    driver.offer(0, &[&[0; 4]], &[4]);
    driver.offer(0, &[&[0; 4]], &[1, 3]);
    driver.device.process().unwrap();
    assert_eq!(
        [driver.take(0), driver.take(0)],
        [Some(vec![0; 4]), Some(vec![0; 4])]
    );
    assert_eq!(
        (
            driver.interrupts(),
            driver.read(VIRTIO_MMIO_INTERRUPT_STATUS)
        ),
        (1, 1)
    );
    driver.write(VIRTIO_MMIO_INTERRUPT_ACK, 1).unwrap();
    assert_eq!(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
}

#[test]
fn a_fuse_request_that_spans_descriptors_is_answered() {
    const INIT: u32 = 26;
    let words = |words: &[u32]| {
        words
            .iter()
            .flat_map(|w| w.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let request = words(&[56, INIT, 42, 0, 0, 0, 0, 0, 0, 0, 7, 31, 4096, 0]);
    let mut driver = Driver::new(fs());
    driver.offer(1, &[&request[..5], &request[5..]], &[10, 200]);
    driver.device.process().unwrap();
    let reply = driver.take(1).unwrap();
    assert_eq!(reply[..20], words(&[reply.len() as u32, 0, 42, 0, 7]));
}

#[test]
fn a_turn_that_is_cut_short_still_asks_the_guest_to_ring() {
    let mut driver = Driver::new(fs());
    driver.offer(1, &[&[0; 40]], &[16]);
    (1..SIZE).for_each(|_| driver.publish(1, 0));
    driver.device.process().unwrap();
    let event = GuestAddress(used(1) + 4 + 8 * u64::from(SIZE));
    let awaited: u16 = vm_memory::Bytes::read_obj(driver.memory, event).unwrap();
    assert_eq!((awaited, driver.interrupts()), (SIZE, 1));
}

#[test]
fn a_queue_that_is_withdrawn_is_left_alone() {
    let mut driver = Driver::new(pmem());
    driver.offer(0, &[&[0; 4]], &[4]);
    driver.write(VIRTIO_MMIO_QUEUE_READY, 0).unwrap();
    driver.write(VIRTIO_MMIO_QUEUE_READY, 1).unwrap();
    driver.device.process().unwrap();
    assert_eq!(
        (driver.read(VIRTIO_MMIO_QUEUE_READY), driver.take(0)),
        (0, None)
    );
}

#[test]
fn features_that_were_not_offered_are_refused() {
    let driver = Driver::cold(pmem());
    driver.write(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1).unwrap();
    driver.write(VIRTIO_MMIO_DRIVER_FEATURES, 0b101).unwrap();
    driver.write(VIRTIO_MMIO_STATUS, 11).unwrap();
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 3);
}

#[test]
fn a_paused_device_leaves_its_queues_alone() {
    let mut driver = Driver::new(pmem());
    driver.device.pause().unwrap();
    driver.offer(0, &[], &[4]);
    driver.device.process().unwrap();
    assert_eq!(driver.take(0), None);
    driver.device.resume();
    driver.device.process().unwrap();
    assert!(driver.take(0).is_some());
}

/// What every device must do across a snapshot.
fn survives_a_snapshot<D: Device>(make: impl Fn() -> D, queue: usize) {
    let mut source = Driver::new(make());
    assert!(!source.copy(make()).is_rung());

    // One request's interrupt is unacknowledged, and another's doorbell is lost with the source.
    source.offer(queue, &[&[0; 44]], &[64]);
    source.device.process().unwrap();
    source.take(queue).unwrap();
    source.offer(queue, &[&[0; 44]], &[64]);
    let mut copy = source.copy(make());
    assert_eq!(copy.interrupts(), 1);
    assert!(copy.is_rung());
    for driver in [&mut source, &mut copy] {
        driver.device.process().unwrap();
        assert!(driver.take(queue).is_some());
        assert_eq!((driver.take(queue), driver.interrupts()), (None, 2));
    }
}

#[test]
fn every_device_survives_a_snapshot() {
    survives_a_snapshot(pmem, 0);
    survives_a_snapshot(fs, 1);
    survives_a_snapshot(|| Vsock::new(None).unwrap(), 1);
    survives_a_snapshot(block, 0);
    survives_a_snapshot(entropy, 0);
    survives_a_snapshot(balloon, 1);
    survives_a_snapshot(|| net(None).0, 1);
}

#[test]
fn another_devices_state_or_another_image_is_refused() {
    let saved = Driver::new(pmem()).device.save().unwrap();
    let refusal = |device: &dyn Transport| device.restore(&saved).unwrap_err().to_string();
    assert!(refusal(&Driver::cold(fs()).device).contains("virtio-pmem"));
    let larger = Pmem::new(GuestAddress(1 << 32), 4 << 20);
    assert!(refusal(&Driver::cold(larger).device).contains("pmem image"));
}

/// Whatever came before, a reset gives a device that works.
fn recovers<D: Device>(
    device: D,
    queue: usize,
    writes: &[(u32, u32)],
    descriptors: &[(u64, u32, u16, u16)],
) {
    let mut driver = Driver::new(device);
    for (index, descriptor) in (0..).zip(descriptors) {
        driver.describe(queue, index, *descriptor);
        driver.publish(queue, index);
    }
    let _ = driver.device.process();
    for &(register, value) in writes {
        let _ = driver.write(4 * register, value);
        driver.read(value % 0x200);
        let _ = driver.device.process();
    }
    driver.start();
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 15);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn nonsense_from_a_driver_never_panics(
        writes in prop::collection::vec((0..0x44u32, prop_oneof![0..16u32, any::<u32>()]), 0..60),
        descriptors in prop::collection::vec(
            (prop_oneof![0..0x8000u64, any::<u64>()], prop_oneof![0..200u32, any::<u32>()], 0..8u16, 0..10u16),
            0..usize::from(SIZE),
        ),
    ) {
        recovers(pmem(), 0, &writes, &descriptors);
        recovers(fs(), 1, &writes, &descriptors);
        recovers(block(), 0, &writes, &descriptors);
        recovers(entropy(), 0, &writes, &descriptors);
        (0..3).for_each(|queue| recovers(balloon(), queue, &writes, &descriptors));
        (0..2).for_each(|queue| recovers(net(None).0, queue, &writes, &descriptors));
        recovers(Vsock::new(None).unwrap(), 1, &writes, &descriptors);
    }
}
