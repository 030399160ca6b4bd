//! A disk's requests that are under way in io_uring.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use io_uring::IoUring;
use io_uring::opcode::{Fsync, Readv, Writev};
use io_uring::register::Restriction;
use io_uring::types::{Fd, FsyncFlags};

use super::disk::Disk;
use super::request::{Action, Request};
use crate::devices::virtio::buffers::Vectors;

pub(super) struct Ring {
    uring: IoUring,
    pending: BTreeMap<u64, Pending>,
    next_id: u64,
    capacity: usize,
}

struct Pending {
    request: Request,
    /// The kernel may read the list, and look up the descriptor, until the request is over.
    _vectors: Vectors,
    _disk: Arc<Disk>,
}

impl Ring {
    /// seccomp does not see what io_uring does, so the ring is itself held to three operations.
    pub(super) fn new(capacity: u16) -> io::Result<Self> {
        let uring = IoUring::builder()
            .setup_r_disabled()
            .build(capacity.into())?;
        let mut allowed = [Readv::CODE, Writev::CODE, Fsync::CODE].map(Restriction::sqe_op);
        uring.submitter().register_restrictions(&mut allowed)?;
        uring.submitter().register_enable_rings()?;
        Ok(Self {
            uring,
            pending: BTreeMap::new(),
            next_id: 0,
            capacity: capacity.into(),
        })
    }

    /// Has an edge when a request is over.
    #[expect(
        unsafe_code,
        reason = "the crate lends its descriptor only as a number"
    )]
    pub(super) fn event(&self) -> BorrowedFd<'_> {
        // SAFETY: the ring owns the descriptor, and outlives the borrow.
        unsafe { BorrowedFd::borrow_raw(self.uring.as_raw_fd()) }
    }

    pub(super) fn is_full(&self) -> bool {
        self.pending.len() >= self.capacity
    }

    /// Queues a read, a write or a flush. The ring must not be full.
    #[expect(unsafe_code, reason = "hands guest memory to the kernel")]
    pub(super) fn submit(&mut self, request: Request, disk: &Arc<Disk>) {
        let (mut vectors, (buffers, bytes)) = (Vectors::default(), request.data());
        buffers.gather(bytes, &mut vectors);
        let (list, count) = (vectors.as_slice().as_ptr(), vectors.as_slice().len() as u32);
        let fd = Fd(disk.file.as_raw_fd());
        let entry = match request.action {
            Action::Read(offset) => Readv::new(fd, list, count).offset(offset).build(),
            Action::Write(offset) => Writev::new(fd, list, count).offset(offset).build(),
            _ => Fsync::new(fd).flags(FsyncFlags::DATASYNC).build(),
        };
        self.next_id += 1;
        // SAFETY: the list and the file are kept in `pending` until the entry completes, and guest
        // RAM is never unmapped. The queue has a place for each pending request.
        let _ = unsafe { self.uring.submission().push(&entry.user_data(self.next_id)) };
        let pending = Pending {
            request,
            _vectors: vectors,
            _disk: disk.clone(),
        };
        self.pending.insert(self.next_id, pending);
    }

    /// Starts what is queued, and returns the requests that are over and whether each succeeded.
    pub(super) fn finished(&mut self, wait_for_all: bool) -> Vec<(Request, bool)> {
        let awaited = if wait_for_all { self.pending.len() } else { 0 };
        // A signal, or a kernel that is short of memory, cuts the call short.
        while !self.uring.submission().is_empty() || self.uring.completion().len() < awaited {
            let result = self.uring.submit_and_wait(awaited);
            if result
                .is_err_and(|it| !matches!(it.raw_os_error(), Some(libc::EINTR | libc::EAGAIN)))
            {
                break;
            }
        }
        let finish = |entry: io_uring::cqueue::Entry| {
            let request = self.pending.remove(&entry.user_data())?.request;
            let ok = usize::try_from(entry.result()) == Ok(request.data_bytes());
            Some((request, ok))
        };
        self.uring.completion().filter_map(finish).collect()
    }
}
