//! Messages and descriptors over a Unix stream: a 32-bit length, then postcard.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// Room for the pieces of an image of 128 layers, and a snapshot's files.
const MAX_DESCRIPTORS: usize = 176;
const RIGHTS_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
const LENGTH_BYTES: usize = size_of::<u32>();

#[derive(Debug)]
pub(super) struct Channel(pub(super) UnixStream);

/// The descriptors that came with a message, in order.
pub(super) struct Rights(std::vec::IntoIter<OwnedFd>);

impl Rights {
    pub(super) fn take<T: From<OwnedFd>>(&mut self) -> io::Result<T> {
        let next = self.0.next().map(T::from);
        next.ok_or_else(|| io::Error::other("a descriptor is missing; are too many files open?"))
    }

    pub(super) fn take_many<T: From<OwnedFd>>(&mut self, count: usize) -> io::Result<Vec<T>> {
        (0..count).map(|_| self.take()).collect()
    }

    pub(super) fn take_if<T: From<OwnedFd>>(&mut self, sent: bool) -> io::Result<Option<T>> {
        sent.then(|| self.take()).transpose()
    }
}

impl Channel {
    pub(super) fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes =
            postcard::to_extend(message, vec![0; LENGTH_BYTES]).map_err(io::Error::other)?;
        let length = (bytes.len() - LENGTH_BYTES) as u32;
        bytes.splice(..LENGTH_BYTES, length.to_le_bytes());

        let mut space = [MaybeUninit::uninit(); RIGHTS_BYTES];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() && !rights.push(SendAncillaryMessage::ScmRights(fds)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let slices = [IoSlice::new(rest)];
            let sent =
                retry_on_intr(|| sendmsg(&self.0, &slices, &mut rights, SendFlags::NOSIGNAL))?;
            rest = rest.get(sent..).unwrap_or_default();
            rights.clear();
        }
        Ok(())
    }

    /// Sends a short message without allocating, as a signal handler must.
    pub(super) fn send_short(&self, message: &impl Serialize) {
        let mut buffer = [0; 2 * crate::fatal::MAX_BYTES];
        let (length, body) = buffer.split_at_mut(LENGTH_BYTES);
        if let Ok(body) = postcard::to_slice(message, body) {
            let len = body.len();
            length.copy_from_slice(&(len as u32).to_le_bytes());
            let _ = rustix::io::write(&self.0, buffer.split_at(LENGTH_BYTES + len).0);
        }
    }

    /// Waits for a message. The end of the stream is `UnexpectedEof`.
    pub(super) fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Rights)> {
        self.receive_within(None)
    }

    /// Gives up with `WouldBlock` on a message that is still trickling in after `time`. The socket's
    /// own timeout bounds each read.
    pub(super) fn receive_within<T: DeserializeOwned>(
        &self,
        time: Option<Duration>,
    ) -> io::Result<(T, Rights)> {
        let deadline = time.map(|time| Instant::now() + time);
        let mut fds = Vec::new();
        let mut length = [0; LENGTH_BYTES];
        self.fill(&mut length, &mut fds, deadline)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("a message is too long"));
        }
        let mut body = vec![0; length];
        self.fill(&mut body, &mut fds, deadline)?;
        let message = postcard::from_bytes(&body).map_err(io::Error::other)?;
        Ok((message, Rights(fds.into_iter())))
    }

    fn fill(
        &self,
        mut bytes: &mut [u8],
        fds: &mut Vec<OwnedFd>,
        deadline: Option<Instant>,
    ) -> io::Result<()> {
        while !bytes.is_empty() {
            if deadline.is_some_and(|deadline| deadline < Instant::now()) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let mut space = [MaybeUninit::uninit(); RIGHTS_BYTES];
            let mut rights = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::CMSG_CLOEXEC;
            let slices = &mut [IoSliceMut::new(bytes)];
            let got = retry_on_intr(|| recvmsg(&self.0, slices, &mut rights, flags))?.bytes;
            if got == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            for message in rights.drain() {
                if let RecvAncillaryMessage::ScmRights(received) = message {
                    fds.extend(received.take(MAX_DESCRIPTORS - fds.len()));
                }
            }
            bytes = bytes.split_at_mut(got).1;
        }
        Ok(())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::Write;

    use super::*;

    fn pair() -> (Channel, Channel) {
        let (a, b) = UnixStream::pair().unwrap();
        (Channel(a), Channel(b))
    }

    #[test]
    fn descriptors_stay_with_their_message() {
        let (near, far) = pair();
        let file = tempfile::tempfile().unwrap();
        file.set_len(77).unwrap();
        let sender = std::thread::spawn(move || {
            near.send_short(&"first");
            near.send(&vec![1u8; 1 << 20], &[file.as_fd()]).unwrap();
        });
        let (first, mut rights) = far.receive::<String>().unwrap();
        assert_eq!(first, "first");
        assert!(rights.take::<File>().is_err());
        let (second, mut rights) = far.receive::<Vec<u8>>().unwrap();
        assert_eq!(second.len(), 1 << 20);
        assert_eq!(rights.take::<File>().unwrap().metadata().unwrap().len(), 77);
        sender.join().unwrap();
    }

    #[test]
    fn a_lie_about_the_length_is_refused() {
        let (mut near, far) = pair();
        near.0.write_all(&[0xff; 4]).unwrap();
        let refusal = far.receive::<String>().err().unwrap();
        assert_eq!(refusal.to_string(), "a message is too long");
    }
}
