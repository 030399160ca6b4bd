//! Carries one byte stream over a port, with a pipe's behaviour at both ends.
//!
//! Closing a virtio serial port drops what is in flight, so the ends are spelled out. Data goes in
//! chunks, each after its length, and an empty chunk is the end of the file. Any byte in the other
//! direction says that the reader has gone.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};

type Length = u16;
const LENGTH_BYTES: usize = size_of::<Length>();

/// The most that Linux's driver writes to a port at once.
const FRAME_BYTES: usize = 32 << 10;

/// Sends `source` until it ends, fails or is no longer wanted, and then drops it.
pub fn send(mut source: impl Read + AsFd, mut port: impl Write + AsFd) -> io::Result<()> {
    let mut frame = vec![0; FRAME_BYTES];
    while wait_for_data(source.as_fd(), port.as_fd())? {
        let (header, chunk) = frame.split_at_mut(LENGTH_BYTES);
        let length = match source.read(chunk) {
            Err(error) if is_transient(&error) => continue,
            Ok(0) | Err(_) => break,
            Ok(length) => length,
        };
        header.copy_from_slice(&(length as Length).to_le_bytes());
        port.write_all(frame.split_at(LENGTH_BYTES + length).0)?;
    }
    drop(source);
    port.write_all(&[0; LENGTH_BYTES])
}

/// Copies what [`send`] sent into `sink`, up to the end of the stream.
///
/// If `sink` fails, the sender is told to stop and the rest is dropped. That failure is returned,
/// unless it only says that the reader has gone.
pub fn receive(mut port: impl Read + Write, sink: impl AsFd) -> io::Result<()> {
    let mut chunk = Vec::new();
    let mut delivery = Ok(());
    loop {
        let mut length = [0; LENGTH_BYTES];
        port.read_exact(&mut length)?;
        chunk.resize(Length::from_le_bytes(length).into(), 0);
        if chunk.is_empty() {
            break;
        }
        port.read_exact(&mut chunk)?;
        if delivery.is_ok() {
            delivery = deliver(sink.as_fd(), &chunk);
            if delivery.is_err() {
                port.write_all(&[0])?;
            }
        }
    }
    match delivery {
        Err(Errno::PIPE) => Ok(()),
        other => Ok(other?),
    }
}

/// Waits until `source` can be read (true) or the other end of `port` has had enough (false).
fn wait_for_data(source: BorrowedFd, port: BorrowedFd) -> io::Result<bool> {
    let mut fds = [source, port].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    retry_on_intr(|| poll(&mut fds, None))?;
    let [_, port] = fds;
    Ok(port.revents().is_empty())
}

fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::Interrupted | io::ErrorKind::WouldBlock
    )
}

/// Writes all of `bytes`, even to a descriptor that another process has made non-blocking.
fn deliver(sink: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(sink, bytes)) {
            Ok(written) => bytes = bytes.split_at(written).1,
            Err(Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&sink, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::io::PipeWriter;
    use std::os::unix::net::UnixStream;
    use std::thread::{self, JoinHandle};

    use super::*;

    /// Returns a pipe whose bytes reach `sink` through a relay, and the relay's outcome.
    fn relay_to(sink: impl AsFd + Send + 'static) -> (PipeWriter, JoinHandle<io::Result<()>>) {
        let (source, input) = io::pipe().unwrap();
        let (near, far) = UnixStream::pair().unwrap();
        thread::spawn(move || send(source, near));
        (input, thread::spawn(move || receive(far, sink)))
    }

    fn write_until_refused(mut input: PipeWriter) -> io::Error {
        io::copy(&mut io::repeat(b'y'), &mut input).unwrap_err()
    }

    #[test]
    fn bytes_and_their_end_arrive_even_through_a_non_blocking_sink() {
        let sent: Vec<u8> = (0..1_000_003_u32).map(|n| (n % 251) as u8).collect();
        let (mut output, sink) = io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&sink, true).unwrap();
        let (mut input, relay) = relay_to(sink);
        let mut received = Vec::new();
        thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || input.write_all(sent).unwrap());
            output.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent);
        relay.join().unwrap().unwrap();
    }

    #[test]
    fn a_reader_that_leaves_breaks_the_writers_pipe() {
        let (_, sink) = io::pipe().unwrap();
        let (input, relay) = relay_to(sink);
        assert_eq!(write_until_refused(input).kind(), io::ErrorKind::BrokenPipe);
        relay.join().unwrap().unwrap();
    }

    #[test]
    fn a_full_disk_stops_the_writer_and_is_reported() {
        let (input, relay) = relay_to(File::create("/dev/full").unwrap());
        write_until_refused(input);
        let error = relay.join().unwrap().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }
}
