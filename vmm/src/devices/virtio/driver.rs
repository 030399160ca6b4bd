//! A guest's driver for tests, which talks to a device through its registers and rings alone.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    reason = "only tests and fuzzers have a driver"
)]

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::mmio::{Mmio, Transport};
use super::{Device, Failure};
use crate::devices::irq::Irq;
use crate::memory::Ram;

pub(crate) const RAM_BYTES: usize = 16 << 20;
pub(crate) const NEXT: u16 = 1;
pub(crate) const WRITE: u16 = 2;
pub(crate) const SIZE: u16 = 8;
/// Each descriptor has a buffer of this size to itself.
const SLOT_BYTES: u64 = 128 << 10;

/// An address, a length, flags and the index of the next.
pub(crate) type Descriptor = (u64, u32, u16, u16);

pub(crate) struct Driver<D> {
    pub(crate) device: Mmio<D>,
    pub(crate) memory: &'static GuestMemoryMmap,
    #[cfg_attr(not(test), expect(dead_code, reason = "no fuzzer counts them"))]
    edges: Arc<AtomicU32>,
    /// For each queue: the next descriptor, and the next places in its two rings.
    pub(crate) cursors: Vec<[u16; 3]>,
}

/// RAM is never unmapped.
pub(crate) fn new_ram() -> &'static Ram {
    Box::leak(Box::new(Ram::zeroed(RAM_BYTES, false).unwrap()))
}

pub(crate) fn table(queue: usize) -> u64 {
    0x1000 * (1 + queue as u64)
}

pub(crate) fn offered(queue: usize) -> u64 {
    table(queue) + 0x400
}

pub(crate) fn used(queue: usize) -> u64 {
    table(queue) + 0x800
}

fn slot(queue: usize, index: u16) -> u64 {
    SLOT_BYTES * (1 + queue as u64 * u64::from(SIZE) + u64::from(index))
}

impl<D: Device> Driver<D> {
    /// A device that no driver has touched.
    #[cfg(test)]
    pub(crate) fn cold(device: D) -> Self {
        Self::in_ram(device, new_ram())
    }

    pub(crate) fn in_ram(device: D, ram: &'static Ram) -> Self {
        let (memory, edges) = (ram.guest(), Arc::<AtomicU32>::default());
        Self {
            device: Mmio::new(device, ram, Irq::new(edges.clone(), 5)).unwrap(),
            memory,
            edges,
            cursors: vec![[0; 3]; D::QUEUE_SIZES.len()],
        }
    }

    #[cfg(test)]
    pub(crate) fn new(device: D) -> Self {
        let mut driver = Self::cold(device);
        driver.start();
        driver
    }

    /// Resets the device and brings it up as Linux does, with all its features.
    pub(crate) fn start(&mut self) {
        self.start_without(0);
    }

    /// Leaves out the `declined` ones among the first 32 features.
    pub(crate) fn start_without(&mut self, declined: u32) {
        for queue in 0..self.cursors.len() {
            self.cursors[queue] = [0; 3];
            self.store(offered(queue), [0u32; 8]);
            self.store(used(queue), 0u32);
        }
        let mut writes = vec![(VIRTIO_MMIO_STATUS, 0), (VIRTIO_MMIO_STATUS, 3)];
        for (page, declined) in [(0, declined), (1, 0)] {
            self.write(VIRTIO_MMIO_DEVICE_FEATURES_SEL, page).unwrap();
            let features = self.read(VIRTIO_MMIO_DEVICE_FEATURES) & !declined;
            writes.extend([
                (VIRTIO_MMIO_DRIVER_FEATURES_SEL, page),
                (VIRTIO_MMIO_DRIVER_FEATURES, features),
            ]);
        }
        writes.push((VIRTIO_MMIO_STATUS, 11));
        for queue in 0..self.cursors.len() {
            writes.extend([
                (VIRTIO_MMIO_QUEUE_SEL, queue as u32),
                (VIRTIO_MMIO_QUEUE_NUM, SIZE.into()),
                (VIRTIO_MMIO_QUEUE_DESC_LOW, table(queue) as u32),
                (VIRTIO_MMIO_QUEUE_AVAIL_LOW, offered(queue) as u32),
                (VIRTIO_MMIO_QUEUE_USED_LOW, used(queue) as u32),
                (VIRTIO_MMIO_QUEUE_READY, 1),
            ]);
        }
        writes.push((VIRTIO_MMIO_STATUS, 15));
        for (register, value) in writes {
            self.write(register, value).unwrap();
        }
    }

    /// The same guest on a new device that is restored from this one.
    #[cfg(test)]
    pub(crate) fn copy(&self, fresh: D) -> Self {
        let mut copy = Self::cold(fresh);
        self.device.pause().unwrap();
        let mut ram = vec![0; RAM_BYTES];
        self.memory.read_slice(&mut ram, GuestAddress(0)).unwrap();
        copy.memory.write_slice(&ram, GuestAddress(0)).unwrap();
        let bytes = postcard::to_stdvec(&self.device.save().unwrap()).unwrap();
        copy.device
            .restore(&postcard::from_bytes(&bytes).unwrap())
            .unwrap();
        self.device.resume();
        copy.cursors.clone_from(&self.cursors);
        copy
    }

    pub(crate) fn read(&self, register: u32) -> u32 {
        let mut word = [0; 4];
        self.device.read(register.into(), &mut word);
        u32::from_le_bytes(word)
    }

    pub(crate) fn write(&self, register: u32, value: u32) -> Result<(), Failure> {
        self.device.write(register.into(), &value.to_le_bytes())
    }

    #[cfg(test)]
    pub(crate) fn interrupts(&self) -> u32 {
        self.edges.load(std::sync::atomic::Ordering::SeqCst)
    }

    /// Whether the device has asked for a turn of work since this was last called.
    pub(crate) fn is_rung(&self) -> bool {
        self.device.ring();
        self.device.doorbell().read().unwrap() > 1
    }

    pub(crate) fn store<T: vm_memory::ByteValued>(&self, address: u64, value: T) {
        self.memory.write_obj(value, GuestAddress(address)).unwrap();
    }

    fn load<T: vm_memory::ByteValued>(&self, address: u64) -> T {
        self.memory.read_obj(GuestAddress(address)).unwrap()
    }

    pub(crate) fn describe(&self, queue: usize, index: u16, descriptor: Descriptor) {
        self.describe_at(table(queue) + 16 * u64::from(index), descriptor);
    }

    pub(crate) fn describe_at(&self, at: u64, (address, len, flags, next): Descriptor) {
        self.store(at, address);
        self.store(at + 8, len);
        self.store(at + 12, [flags, next]);
    }

    pub(crate) fn publish(&mut self, queue: usize, head: u16) {
        let place = self.cursors[queue][1];
        self.cursors[queue][1] = place.wrapping_add(1);
        self.store(offered(queue) + 4 + 2 * u64::from(place % SIZE), head);
        self.store(offered(queue) + 2, place.wrapping_add(1));
    }

    /// Offers a chain of the `readable` parts and then of empty buffers of the `writable` sizes.
    pub(crate) fn offer(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) {
        let head = self.cursors[queue][0];
        let parts = (readable.iter().map(|bytes| (*bytes, bytes.len() as u32, 0)))
            .chain(writable.iter().map(|len| (&[][..], *len, WRITE)));
        let count = readable.len() + writable.len();
        for (number, (bytes, len, flags)) in parts.enumerate() {
            let index = self.cursors[queue][0];
            self.cursors[queue][0] = (index + 1) % SIZE;
            self.memory
                .write_slice(bytes, GuestAddress(slot(queue, index)))
                .unwrap();
            let flags = if number + 1 < count {
                flags | NEXT
            } else {
                flags
            };
            self.describe(
                queue,
                index,
                (slot(queue, index), len, flags, (index + 1) % SIZE),
            );
        }
        self.publish(queue, head);
    }

    /// What the device wrote to the next chain that it has completed.
    pub(crate) fn take(&mut self, queue: usize) -> Option<Vec<u8>> {
        let place = self.cursors[queue][2];
        if place == self.load::<u16>(used(queue) + 2) {
            return None;
        }
        self.cursors[queue][2] = place.wrapping_add(1);
        self.store(
            offered(queue) + 4 + 2 * u64::from(SIZE),
            place.wrapping_add(1),
        );
        let [head, written]: [u32; 2] = self.load(used(queue) + 4 + 8 * u64::from(place % SIZE));
        let (mut index, mut bytes) = (head as u16, Vec::new());
        while bytes.len() < written as usize {
            let at = table(queue) + 16 * u64::from(index);
            if self.load::<u16>(at + 12) & WRITE != 0 {
                let mut part = vec![0; self.load::<u32>(at + 8) as usize];
                self.memory
                    .read_slice(&mut part, GuestAddress(slot(queue, index)))
                    .unwrap();
                bytes.extend(part);
            }
            index = (index + 1) % SIZE;
        }
        bytes.truncate(written as usize);
        Some(bytes)
    }
}
