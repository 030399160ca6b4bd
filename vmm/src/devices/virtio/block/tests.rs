use std::fs;
use std::time::Duration;

use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::*;

use super::*;
use crate::devices::limiter::Rate;
use crate::devices::virtio::driver::Driver;
use crate::devices::virtio::mmio::Transport;

/// A disk of four sectors and a bit.
fn disk(read_only: bool, limits: Limits) -> (NamedTempFile, Driver<Block>) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, [7; 2100]).unwrap();
    let disk = Arc::new(Disk::open(file.path(), read_only).unwrap());
    let spec = DriveSpec {
        disk,
        flushes: true,
        asynchronous: false,
        limits,
    };
    (file, Driver::new(Block::new(&spec).unwrap()))
}

fn ask(
    driver: &mut Driver<Block>,
    kind: u32,
    sector: u64,
    data: &[u8],
    room: u32,
) -> Option<Vec<u8>> {
    let request = [&u64::from(kind).to_le_bytes(), &sector.to_le_bytes(), data].concat();
    driver.offer(0, &[&request[..7], &request[7..]], &[room + 1]);
    driver.device.process().unwrap();
    driver.take(0)
}

#[test]
fn what_is_written_is_read_back_however_the_chain_is_cut() {
    let (file, mut driver) = disk(false, Limits::default());
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_OUT, 3, &[9; 512], 0).unwrap(),
        [0]
    );
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0).unwrap(),
        [0]
    );
    let read = ask(&mut driver, VIRTIO_BLK_T_IN, 2, &[], 1024).unwrap();
    assert_eq!(read, [&[7; 512][..], &[9; 512], &[0]].concat());
    assert_eq!(fs::read(file).unwrap()[2047..2049], [9, 7]);
}

#[test]
fn a_request_that_does_not_fit_fails_and_changes_nothing() {
    for (read_only, sector, len) in [
        (false, 4, 512),
        (false, 3, 1024),
        (false, u64::MAX, 512),
        (false, 0, 100),
        (true, 0, 512),
    ] {
        let (file, mut driver) = disk(read_only, Limits::default());
        let status = ask(&mut driver, VIRTIO_BLK_T_OUT, sector, &vec![9; len], 0).unwrap();
        assert_eq!(status, [VIRTIO_BLK_S_IOERR as u8]);
        assert_eq!(
            ask(&mut driver, 99, 0, &[], 0).unwrap(),
            [VIRTIO_BLK_S_UNSUPP as u8]
        );
        assert_eq!(fs::read(file).unwrap(), [7; 2100]);
    }
}

#[test]
fn a_request_over_the_limit_waits_until_that_is_lifted() {
    let bytes = Some(Rate {
        size: 512,
        refill: Duration::from_secs(1 << 30),
        burst: 0,
    });
    let (_file, mut driver) = disk(
        true,
        Limits {
            bytes,
            requests: None,
        },
    );
    assert!(ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512).is_some());
    assert!(ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512).is_none());
    driver.device.with(|it| {
        it.limiter.change(Limits {
            bytes: Some(Rate::default()),
            requests: None,
        })
    });
    driver.device.process().unwrap();
    assert_eq!(driver.take(0).unwrap().len(), 513);
}
