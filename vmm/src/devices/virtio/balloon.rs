//! virtio-balloon (virtio 1.2, section 5.5): the guest gives pages back to the host, and says how it
//! uses the rest.
//!
//! A page that has been given back may hold anything. So poisoning is not offered, and a Linux that
//! zeroes or poisons its free pages then reports none.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use keiki_snapshot::{PAGE_SIZE, PageSet, byte_range};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{GuestAddress, GuestMemoryBackend};
use zerocopy::IntoBytes;

use super::buffers::Buffers;
use super::queue::Chain;
use super::{Device, Queue, Violation, Work};
use crate::devices::meter::Meter;
use crate::devices::timer::Timer;
use crate::error::Result;

const F_STATISTICS: u64 = 1 << 1;
const F_DEFLATE_ON_OOM: u64 = 1 << 2;
const F_REPORTING: u64 = 1 << 5;
const ACTUAL_OFFSET: u64 = 4;
/// Linux names 256 pages in a request. Those past this many stay with the guest.
const MAX_PAGES_PER_REQUEST: usize = 4096;
/// A statistic is a tag of two bytes and a value of eight.
const STATISTIC_BYTES: usize = 10;
const MAX_TAGS: u16 = 64;

/// A balloon to give a machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct BalloonSpec {
    /// The pages of 4 KiB that the guest should give up.
    pub target_pages: u32,
    /// Whether the guest may take them back when it runs out of memory.
    pub deflate_on_oom: bool,
    /// How often to ask for statistics, if at all.
    pub statistics_interval: Option<Duration>,
    /// Whether the guest gives back pages that are free, unasked.
    pub free_page_reporting: bool,
}

/// What a guest last said of its memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BalloonReport {
    /// The pages that it has given up.
    pub actual_pages: u32,
    /// Its statistics, by their tags in the virtio specification.
    pub statistics: BTreeMap<u16, u64>,
}

pub(crate) struct Balloon {
    pub(crate) spec: BalloonSpec,
    pub(crate) report: BalloonReport,
    features: u64,
    /// The guest's buffer of statistics, and when it came. Handing it back asks for new ones.
    held: Option<(Chain, Instant)>,
    /// Only for statistics.
    timer: Option<Timer>,
}

impl Balloon {
    pub(crate) fn new(spec: BalloonSpec) -> io::Result<Self> {
        Ok(Self {
            spec,
            report: BalloonReport::default(),
            features: 0,
            held: None,
            timer: (spec.statistics_interval.map(|_| Timer::new())).transpose()?,
        })
    }

    fn poll_statistics(&mut self, queue: &mut Queue, meter: &Meter) -> Work {
        let interval = self.spec.statistics_interval.unwrap_or(Duration::MAX);
        if let Some((chain, _)) = self.held.take_if(|(_, came)| came.elapsed() >= interval) {
            queue.complete(chain, 0)?;
        }
        if self.held.is_none()
            && let Some(chain) = queue.pop()?
        {
            self.read_statistics(&chain.readable)?;
            meter.updates.add(1);
            self.held = Some((chain, Instant::now()));
        }
        if let Some(((_, came), timer)) = self.held.as_ref().zip(self.timer.as_ref()) {
            timer.set(interval.saturating_sub(came.elapsed()));
        }
        Ok(())
    }

    fn read_statistics(&mut self, buffers: &Buffers) -> Work {
        for index in 0..(buffers.len() / STATISTIC_BYTES).min(MAX_TAGS.into()) {
            let mut entry = [0; STATISTIC_BYTES];
            buffers.read_at(index * STATISTIC_BYTES, &mut entry)?;
            let [low, high, value @ ..] = entry;
            if let tag @ ..MAX_TAGS = u16::from_le_bytes([low, high]) {
                self.report
                    .statistics
                    .insert(tag, u64::from_le_bytes(value));
            }
        }
        Ok(())
    }
}

fn inflate(queue: &mut Queue, meter: &Meter) -> Work {
    while let Some(chain) = queue.pop()? {
        let count = chain.readable.len() / size_of::<u32>();
        let mut numbers = vec![0u32; count.min(MAX_PAGES_PER_REQUEST)];
        chain.readable.read_at(0, numbers.as_mut_bytes())?;
        let pages = PageSet::from_iter(
            numbers
                .iter()
                .map(|page| *page as usize..*page as usize + 1),
        );
        for bytes in pages.runs().iter().map(byte_range) {
            let start = GuestAddress(bytes.start as u64);
            let slice = queue.ram().guest().get_slice(start, bytes.len());
            queue.ram().discard(&slice.map_err(|_| Violation::Address)?);
        }
        meter.from_guest.count(Some(pages.len() * PAGE_SIZE));
        queue.complete(chain, 0)?;
    }
    Ok(())
}

fn take_reports(queue: &mut Queue, meter: &Meter) -> Work {
    while let Some(mut chain) = queue.pop()? {
        // Nothing is written to them, so they need be in no snapshot.
        let free = std::mem::take(&mut chain.writable);
        free.segments()
            .iter()
            .for_each(|slice| queue.ram().discard(slice));
        meter.other.count(Some(free.len()));
        queue.complete(chain, 0)?;
    }
    Ok(())
}

impl Device for Balloon {
    const NAME: &'static str = "virtio-balloon";
    const ID: u32 = VIRTIO_ID_BALLOON;
    /// To inflate and to deflate. Then for statistics and for reports, without a gap for one that
    /// the driver did not take.
    const QUEUE_SIZES: &'static [u16] = &[128; 4];
    const STATE_VERSION: u16 = 1;

    type State = BalloonReport;

    fn features(&self) -> u64 {
        (F_STATISTICS * u64::from(self.spec.statistics_interval.is_some()))
            | (F_DEFLATE_ON_OOM * u64::from(self.spec.deflate_on_oom))
            | (F_REPORTING * u64::from(self.spec.free_page_reporting))
    }

    fn negotiate(&mut self, features: u64) {
        self.features = features;
    }

    fn config(&self) -> Vec<u8> {
        [self.spec.target_pages, self.report.actual_pages]
            .map(u32::to_le_bytes)
            .concat()
    }

    fn write_config(&mut self, offset: u64, data: &[u8]) {
        if let (ACTUAL_OFFSET, Ok(word)) = (offset, data.try_into()) {
            self.report.actual_pages = u32::from_le_bytes(word);
        }
    }

    fn host_events(&self) -> Vec<BorrowedFd<'_>> {
        self.timer.iter().map(AsFd::as_fd).collect()
    }

    fn process(&mut self, queues: &mut [Queue], meter: &Meter) -> Work {
        let [inflating, deflating, third, fourth] = queues else {
            return Err(Violation::Ring);
        };
        inflate(inflating, meter)?;
        // The guest's next touch brings such a page back.
        while let Some(chain) = deflating.pop()? {
            meter
                .to_guest
                .count(Some(chain.readable.len() / size_of::<u32>() * PAGE_SIZE));
            deflating.complete(chain, 0)?;
        }
        if self.features & F_STATISTICS == 0 {
            return take_reports(third, meter);
        }
        self.poll_statistics(third, meter)?;
        take_reports(fourth, meter)
    }

    fn settle(&mut self, queues: &mut [Queue], _: &Meter) -> Work {
        if let Some(((chain, _), queue)) = self.held.take().zip(queues.get_mut(2)) {
            queue.put_back(chain);
        }
        Ok(())
    }

    fn reset(&mut self) {
        (self.held, self.report) = (None, BalloonReport::default());
    }

    fn save(&self) -> Result<BalloonReport> {
        Ok(self.report.clone())
    }

    fn restore(&mut self, report: BalloonReport) -> Result<()> {
        self.report = report;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;
    use crate::devices::virtio::driver::Driver;
    use crate::devices::virtio::mmio::Transport;

    fn balloon() -> Balloon {
        let statistics_interval = Some(Duration::from_secs(3600));
        Balloon::new(BalloonSpec {
            statistics_interval,
            ..BalloonSpec::default()
        })
        .unwrap()
    }

    #[test]
    fn only_the_pages_that_were_named_are_given_back() {
        let mut driver = Driver::new(balloon());
        let pages = [3000u32, 3001, 3002].map(|page| GuestAddress(u64::from(page) << 12));
        pages
            .iter()
            .for_each(|at| driver.memory.write_obj(7u8, *at).unwrap());
        driver.offer(0, &[[3002u32, 3000].as_bytes()], &[]);
        driver.device.process().unwrap();
        assert_eq!(
            pages.map(|at| driver.memory.read_obj::<u8>(at).unwrap()),
            [0, 7, 0]
        );

        driver.offer(0, &[u32::MAX.as_bytes()], &[]);
        assert!(driver.device.process().is_err());
    }

    #[test]
    fn a_copy_has_the_statistics_and_asks_for_more() {
        let mut source = Driver::new(balloon());
        source.offer(2, &[&[5, 0, 42, 0, 0, 0, 0, 0, 0, 0]], &[]);
        source.device.process().unwrap();
        assert_eq!(source.take(2), None);

        let mut copy = source.copy(balloon());
        assert_eq!(copy.device.with(|it| it.report.statistics[&5]), 42);
        copy.device.process().unwrap();
        copy.device
            .with(|it| it.spec.statistics_interval = Some(Duration::ZERO));
        copy.device.process().unwrap();
        assert_eq!(copy.take(2), Some(Vec::new()));
    }
}
