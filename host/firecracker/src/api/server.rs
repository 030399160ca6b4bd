//! The API's socket and its clients. One that is slow or silent holds up no other.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Mutex;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, RecvFlags, SendFlags, Shutdown, SocketFlags};

use super::refusal;
use crate::error::Fault;
use crate::http::{CONTINUE, Parsed, Request, Response};
use crate::lock;

const MAX_CLIENTS: usize = 128;
const READ_BYTES: usize = 4096;
/// How long to wait before accepting again when the process has no descriptor to spare.
const RETRY_TIME: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

pub(super) struct Server {
    listener: UnixListener,
    max_body_bytes: usize,
}

pub(super) struct Client {
    socket: OwnedFd,
    input: Vec<u8>,
    output: Vec<u8>,
    /// Whether it has been told to send the body of its present request.
    is_encouraged: bool,
    /// Whether it has had its last response. What it still sends is read and dropped, since closing
    /// the socket would fail its write before it had read why.
    is_done: bool,
}

impl Server {
    pub(super) fn bind(path: &Path, max_body_bytes: usize) -> io::Result<Self> {
        let listener = UnixListener::bind(path)?;
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            max_body_bytes,
        })
    }

    /// Holds `busy` whenever it is not waiting for its clients.
    pub(super) fn run(
        &self,
        busy: &Mutex<()>,
        answer: impl Fn(&Request) -> Response,
    ) -> io::Result<Infallible> {
        let (mut clients, mut is_starved) = (Vec::<Client>::new(), false);
        loop {
            let interest = |it: &Client| {
                if it.output.is_empty() {
                    PollFlags::IN
                } else {
                    PollFlags::OUT
                }
            };
            let mut watched = Vec::from_iter(
                clients
                    .iter()
                    .map(|it| PollFd::new(&it.socket, interest(it))),
            );
            watched.extend((!is_starved).then(|| PollFd::new(&self.listener, PollFlags::IN)));
            retry_on_intr(|| poll(&mut watched, is_starved.then_some(&RETRY_TIME)))?;
            let mut ready =
                Vec::from_iter(watched.iter().map(|it| !it.revents().is_empty())).into_iter();

            let _busy = lock(busy);
            clients.retain_mut(|it| {
                ready.next() != Some(true) || it.attend(self.max_body_bytes, &answer).is_ok()
            });
            if ready.next() != Some(false) {
                let accepted =
                    net::accept_with(&self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
                is_starved = matches!(accepted, Err(Errno::MFILE | Errno::NFILE));
                if let Ok(mut client) = accepted.map(Client::new) {
                    if clients.len() < MAX_CLIENTS {
                        clients.push(client);
                    } else {
                        let fault = Fault::Refused(format!(
                            "the API already has {MAX_CLIENTS} connections"
                        ));
                        Response {
                            status: 503,
                            ..refusal(&fault)
                        }
                        .encode(true, &mut client.output);
                        let _ = client.send();
                    }
                }
            }
        }
    }
}

impl Client {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            input: Vec::new(),
            output: Vec::new(),
            is_encouraged: false,
            is_done: false,
        }
    }

    /// Goes as far as it can without waiting. Fails when the client has gone.
    pub(super) fn attend(
        &mut self,
        max_body_bytes: usize,
        answer: &impl Fn(&Request) -> Response,
    ) -> rustix::io::Result<()> {
        if self.output.is_empty() {
            self.input.reserve(READ_BYTES);
            match net::recv(
                &self.socket,
                spare_capacity(&mut self.input),
                RecvFlags::empty(),
            ) {
                Ok((0, _)) => return Err(Errno::PIPE),
                Ok(_) | Err(Errno::AGAIN) => {}
                Err(errno) => return Err(errno),
            }
        }
        while self.send()? {
            if self.is_done {
                self.input.clear();
                return net::shutdown(&self.socket, Shutdown::Write);
            }
            let response = match Request::take(&mut self.input, max_body_bytes) {
                Parsed::Hesitant if !std::mem::replace(&mut self.is_encouraged, true) => {
                    self.output.extend(CONTINUE);
                    continue;
                }
                Parsed::Partial | Parsed::Hesitant => break,
                Parsed::Whole(request) => {
                    (self.is_done, self.is_encouraged) = (request.is_last, false);
                    answer(&request)
                }
                Parsed::Invalid(reason) => {
                    self.is_done = true;
                    refusal(&Fault::Refused(reason))
                }
            };
            response.encode(self.is_done, &mut self.output);
        }
        Ok(())
    }

    /// Whether all the output has gone.
    fn send(&mut self) -> rustix::io::Result<bool> {
        if !self.output.is_empty() {
            match net::send(&self.socket, &self.output, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => {}
                sent => drop(self.output.drain(..sent?)),
            }
        }
        Ok(self.output.is_empty())
    }
}
