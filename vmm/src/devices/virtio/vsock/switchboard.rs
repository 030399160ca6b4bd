//! How a sandbox's guest connects to its owner, though its monitor can create no socket.
//!
//! For each connection the device writes a byte, and the owner answers with a byte and a socket.
//! All such sockets are alike, so each goes to whichever request has waited longest.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendFlags, recvmsg,
    sendmsg,
};

use super::MAX_CONNECTIONS;
use super::connection::Progress;
use super::packet::Ports;

/// The port of the host at which a guest reaches its owner.
pub const SWITCHBOARD_PORT: u32 = 1027;

/// So many always fit the socket, and each answer brings the device back to ask for more.
const MAX_ASKED: usize = 16;

pub(super) struct Switchboard {
    socket: OwnedFd,
    waiting: VecDeque<Progress>,
    /// The bytes that have been written and not answered. A request that is withdrawn leaves one.
    asked: usize,
}

impl Switchboard {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket,
            waiting: VecDeque::new(),
            asked: 0,
        }
    }

    /// Returns false if the request cannot wait.
    pub(super) fn hold(&mut self, request: Progress) -> bool {
        self.withdraw(request.ports);
        let has_room = self.waiting.len() < MAX_CONNECTIONS;
        self.waiting.extend(has_room.then_some(request));
        has_room
    }

    pub(super) fn withdraw(&mut self, ports: Ports) {
        self.waiting.retain(|it| it.ports != ports);
    }

    pub(super) fn clear(&mut self) {
        self.waiting.clear();
    }

    pub(super) fn waiting(&self) -> impl Iterator<Item = Ports> {
        self.waiting.iter().map(|it| it.ports)
    }

    /// Asks for what is needed, and returns the requests that are settled, with a socket or refused.
    pub(super) fn settle(&mut self) -> Vec<(Progress, Option<OwnedFd>)> {
        let mut settled = Vec::new();
        while self.asked > 0 {
            match self.receive() {
                Err(Errno::AGAIN) => break,
                answer => settled.extend(
                    self.waiting
                        .pop_front()
                        .map(|it| (it, answer.ok().flatten())),
                ),
            }
            self.asked -= 1;
        }
        while self.asked < self.waiting.len().min(MAX_ASKED) {
            let (byte, flags) = (
                [IoSlice::new(&[0])],
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            );
            match sendmsg(
                &self.socket,
                &byte,
                &mut SendAncillaryBuffer::default(),
                flags,
            ) {
                Ok(_) => self.asked += 1,
                Err(_) => settled.extend(self.waiting.pop_back().map(|it| (it, None))),
            }
        }
        settled
    }

    fn receive(&self) -> Result<Option<OwnedFd>, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut rights,
            flags,
        )?;
        Ok(rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        }))
    }
}
