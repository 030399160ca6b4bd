//! `--console`: copies the guest's serial console to standard error, as text that stays text.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use keiki_sandbox::printable;

const MAX_LINE_BYTES: u64 = 1000;

/// Dropping this waits until all that has been written is shown.
pub(super) struct Console {
    input: Arc<OwnedFd>,
    copier: Option<JoinHandle<()>>,
}

impl Console {
    pub(super) fn start() -> io::Result<Self> {
        let (input, output) = UnixStream::pair()?;
        let copier = thread::Builder::new().spawn(|| copy(BufReader::new(output)))?;
        Ok(Self {
            input: Arc::new(input.into()),
            copier: Some(copier),
        })
    }

    pub(super) fn input(&self) -> Arc<OwnedFd> {
        self.input.clone()
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if let Ok(input) = self.input.try_clone() {
            let _ = UnixStream::from(input).shutdown(Shutdown::Write);
            self.copier.take().map(JoinHandle::join);
        }
    }
}

fn copy(mut console: impl BufRead) {
    let mut line = Vec::new();
    while let Ok(1..) = (&mut console)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut line)
    {
        let _ = writeln!(
            io::stderr(),
            "console| {}",
            printable(line.trim_ascii_end())
        );
        line.clear();
    }
}
