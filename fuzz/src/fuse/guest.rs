//! A guest that sends any request, and an owner that saves, restores and reviews meanwhile.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use keiki_workspace::{
    Binding, Mode, Reply, Request, Review, Server, Side, State, choose_packs, mount_name,
    write_pack,
};
use serde::{Deserialize, Serialize};

use super::opcode::*;
use super::rig::{Rig, SECRET, duplicate};
use crate::script::words;

const IN_HEADER_BYTES: usize = 40;
const OUT_HEADER_BYTES: usize = 16;
const ENTRY_BYTES: usize = 128;
const ROOM_BYTES: u16 = 4096;

/// What the rig has, what the server treats specially, and some that are free.
pub(super) const NAMES: [&str; 20] = [
    "file",
    "twin",
    "directory",
    "out",
    "link",
    ".env",
    ".ssh",
    ".git",
    "config",
    "hooks",
    "index",
    "modules",
    "..",
    "../outside",
    "out/file",
    "user.a",
    "security.capability",
    "a",
    "b",
    "c",
];

/// A piece of a request's arguments. Indices wrap around.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Part {
    Word(u32),
    Long(i64),
    Zeros(u8),
    /// The id of an inode that a reply has named. The root is the first.
    Node(u8),
    Handle(u8),
    /// One of [`NAMES`].
    Name(u8),
    MountName,
    Bytes(Vec<u8>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Step {
    /// An opcode, a [`Part::Node`] and the arguments, under a sound header.
    Ask(u8, u8, Vec<Part>),
    /// Any bytes at all.
    Raw(Vec<u8>),
    /// Leaves so much room for the replies that follow.
    Room(u16),
    Save,
    /// Goes on from the last save, in a new server.
    Restore,
    /// Goes back to it, in the same one.
    Revert,
    Review,
}

pub(crate) struct Guest<'a> {
    rig: &'a Rig,
    mode: Mode,
    server: Server,
    scratch: OwnedFd,
    /// Those that the server reads from.
    packs: Vec<File>,
    pub(crate) saved: Option<(State, Vec<File>)>,
    pub(crate) nodes: Vec<u64>,
    pub(crate) handles: Vec<u64>,
    room: u16,
    /// The error number in the last reply.
    pub(super) error: i32,
}

impl<'a> Guest<'a> {
    pub(crate) fn new(rig: &'a Rig, mode: Mode, mut server: Server, packs: Vec<File>) -> Self {
        let scratch = rig.new_scratch();
        let binding = rig.binding(mode, &scratch, &packs);
        let _ = binding.map(|it| server.bind(it));
        Self {
            rig,
            mode,
            server,
            scratch,
            packs,
            saved: None,
            nodes: vec![1],
            handles: vec![0],
            room: ROOM_BYTES,
            error: 0,
        }
    }

    pub(crate) fn perform(&mut self, step: &Step) {
        match step {
            Step::Ask(opcode, node, parts) => self.ask(*opcode, *node, parts),
            Step::Raw(request) => drop(self.exchange(request)),
            Step::Room(bytes) => self.room = *bytes,
            Step::Save => self.save(),
            Step::Restore => {
                if let Some((state, packs)) = &self.saved {
                    let server = Server::restore(state.clone()).unwrap();
                    let copy = Self::new(self.rig, self.mode, server, reopen(packs));
                    (self.server, self.scratch, self.packs) =
                        (copy.server, copy.scratch, copy.packs);
                }
            }
            Step::Revert => {
                if let Some((state, packs)) = &self.saved
                    && self.server.revert(state.clone(), duplicate(packs)).is_ok()
                {
                    self.packs = reopen(packs);
                }
            }
            Step::Review => {
                let binding = self.rig.binding(self.mode, &self.scratch, &self.packs);
                let _ = self.seal().zip(binding).map(|(it, with)| review(it, with));
                self.server.unseal();
            }
        }
    }

    fn ask(&mut self, opcode: u8, node: u8, parts: &[Part]) {
        let pick = |ids: &[u64], index: u8| ids[usize::from(index) % ids.len()].to_le_bytes();
        let mut request = words(&[0, opcode.into(), 1, 0]);
        request.extend(pick(&self.nodes, node));
        request.resize(IN_HEADER_BYTES, 0);
        for part in parts {
            match part {
                Part::Word(word) => request.extend(word.to_le_bytes()),
                Part::Long(long) => request.extend(long.to_le_bytes()),
                Part::Zeros(len) => request.extend(vec![0; (*len).into()]),
                Part::Node(index) => request.extend(pick(&self.nodes, *index)),
                Part::Handle(index) => request.extend(pick(&self.handles, *index)),
                Part::Name(index) => {
                    request.extend(NAMES[usize::from(*index) % NAMES.len()].bytes().chain([0]));
                }
                Part::MountName => request.extend(mount_name(0).into_iter().chain([0])),
                Part::Bytes(bytes) => request.extend(bytes),
            }
        }
        let len = request.len() as u32;
        request[..4].copy_from_slice(&len.to_le_bytes());

        let reply = self.exchange(&request);
        let id = |at| {
            let bytes = reply.get(OUT_HEADER_BYTES + at..)?.first_chunk()?;
            Some(u64::from_le_bytes(*bytes))
        };
        match opcode {
            LOOKUP | SYMLINK | MKNOD | MKDIR | LINK => self.nodes.extend(id(0)),
            OPEN | OPENDIR => self.handles.extend(id(0)),
            CREATE | TMPFILE => {
                self.nodes.extend(id(0));
                self.handles.extend(id(ENTRY_BYTES));
            }
            _ => {}
        }
    }

    fn exchange(&mut self, request: &[u8]) -> Vec<u8> {
        let mut room = Room(vec![0; self.room.into()]);
        let len = self.server.handle(&mut Unread(request), &mut room);
        assert_keeps_the_secret(&room.0);
        let reply = room.0[..len].to_vec();
        assert!(reply.is_empty() || reply[..4] == (len as u32).to_le_bytes());
        self.error = (reply.get(4..8)).map_or(0, |it| -i32::from_le_bytes(it.try_into().unwrap()));
        reply
    }

    fn seal(&mut self) -> Option<State> {
        if self.server.needs_rescue() {
            self.server.tend();
        }
        self.server.seal();
        self.server.save().ok()
    }

    fn save(&mut self) {
        if let Some(state) = self.seal()
            && let Some(packs) = repack(self.rig, &state, &self.scratch, &self.packs)
        {
            self.saved = Some((state, packs));
        }
        self.server.unseal();
    }
}

fn reopen(packs: &[File]) -> Vec<File> {
    duplicate(packs).into_iter().map(File::from).collect()
}

/// The packs of a snapshot of `state`.
pub(crate) fn repack(
    rig: &Rig,
    state: &State,
    scratch: &OwnedFd,
    earlier: &[File],
) -> Option<Vec<File>> {
    let others = Vec::from_iter(earlier.iter().map(AsFd::as_fd));
    let chosen = choose_packs(state, &others).ok()?;
    let kept = Vec::from_iter(chosen.iter().map(|index| others[*index]));
    let output = rig.new_file();
    let is_needed = write_pack(state, scratch.as_fd(), &kept, &others, &output).ok()?;
    let kept = kept
        .iter()
        .map(|it| it.try_clone_to_owned().unwrap().into());
    Some(kept.chain(is_needed.then_some(output)).collect())
}

/// Reads the start of both sides of every change.
pub(crate) fn review(state: State, binding: Binding) -> Option<()> {
    let mut review = Review::open(state, binding).ok()?;
    for change in review.changes().ok()? {
        for side in [Side::Before, Side::After] {
            if let Ok(Some((_, reader))) = review.read(side, &change.path) {
                let mut bytes = Vec::new();
                let _ = reader.take(ROOM_BYTES.into()).read_to_end(&mut bytes);
                assert_keeps_the_secret(&bytes);
            }
        }
    }
    Some(())
}

fn assert_keeps_the_secret(bytes: &[u8]) {
    assert!(!String::from_utf8_lossy(bytes).contains(SECRET));
}

struct Unread<'a>(&'a [u8]);

impl Read for Unread<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Request for Unread<'_> {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn write_to_file(&mut self, file: BorrowedFd<'_>, at: u64, len: usize) -> io::Result<usize> {
        let written = rustix::io::pwrite(file, &self.0[..len], at)?;
        self.0 = &self.0[written..];
        Ok(written)
    }
}

/// Panics if the server writes outside it.
struct Room(Vec<u8>);

impl Reply for Room {
    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn write_at(&mut self, position: usize, bytes: &[u8]) -> io::Result<()> {
        self.0[position..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read_from_file(
        &mut self,
        position: usize,
        file: BorrowedFd<'_>,
        at: u64,
        len: usize,
    ) -> io::Result<usize> {
        Ok(rustix::io::pread(file, &mut self.0[position..][..len], at)?)
    }
}
