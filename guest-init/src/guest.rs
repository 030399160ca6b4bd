//! What all jobs share: the poller, the cgroups, and the machine's clock, randomness and name.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use keiki_protocol::{Failure, MAX_DATA_BYTES, MIN_ENTROPY_BYTES, Thaw};
use rustix::time::{ClockId, clock_settime};

use crate::cgroup::Cgroups;
use crate::command::check_text;
use crate::error::{Context, Fatal, failure};
use crate::network::Gateway;
use crate::poller::{Poller, Received};
use crate::sys;
use crate::workspace::Workspace;

const IDENTITY_PREFIX: &[u8] = b"KEIKI_SANDBOX_ID=";

pub(crate) struct Guest {
    pub(crate) poller: Poller,
    pub(crate) cgroups: Cgroups,
    pub(crate) workspace: Workspace,
    /// Where pipes are read to. Only the pages that output reaches are ever touched.
    pub(crate) scratch: Box<[MaybeUninit<u8>]>,
    /// Pipes that outlived their job. Background processes must neither block nor die on them.
    pub(crate) abandoned: Vec<OwnedFd>,
    /// The upper directory of the root's overlay.
    pub(crate) changes: OwnedFd,
    pub(crate) gateway: Gateway,
    pub(crate) null: File,
    random: File,
    identity: Vec<u8>,
}

impl Guest {
    pub(crate) fn new(changes: OwnedFd) -> Result<Self, Fatal> {
        Ok(Self {
            // Being first, these take descriptors 3 and 4, which must not be handed to a job.
            poller: Poller::new().or_lacks("make an epoll", "CONFIG_EPOLL")?,
            random: File::open("/dev/urandom").or_fatal("open /dev/urandom")?,
            changes,
            gateway: Gateway::default(),
            cgroups: Cgroups::new(),
            workspace: Workspace::new(),
            scratch: Box::new_uninit_slice(MAX_DATA_BYTES),
            abandoned: Vec::new(),
            null: File::open("/dev/null").or_fatal("open /dev/null")?,
            identity: Vec::new(),
        })
    }

    /// What a job without input reads.
    pub(crate) fn null(&self) -> BorrowedFd<'_> {
        self.null.as_fd()
    }

    /// The environment entry that names the sandbox, once the host has given it a name.
    pub(crate) fn identity(&self) -> Option<&[u8]> {
        (!self.identity.is_empty()).then_some(&self.identity)
    }

    /// What the guest adds to a new process's environment.
    pub(crate) fn variables(&mut self, wants_trust: bool) -> Vec<Vec<u8>> {
        let mut entries = Vec::from_iter(self.identity().map(Vec::from));
        if wants_trust {
            entries.extend(self.gateway.trust.variables());
        }
        entries
    }

    /// Takes on the time, the entropy and the name that make this machine unlike its siblings.
    pub(crate) fn renew(&mut self, thaw: &Thaw) -> Result<(), Failure> {
        if thaw.entropy.len() < MIN_ENTROPY_BYTES {
            return Err(failure(format_args!(
                "a thaw needs {MIN_ENTROPY_BYTES} bytes of entropy"
            )));
        }
        check_text(thaw.sandbox_id.as_bytes())?;
        if let Ok(time) = Duration::from_nanos(thaw.unix_nanos).try_into()
            && thaw.unix_nanos != 0
        {
            clock_settime(ClockId::Realtime, time).or_fail("set the clock")?;
        }
        sys::reseed_kernel(self.random.as_fd(), &thaw.entropy).or_fail("reseed the kernel")?;
        if !thaw.sandbox_id.is_empty() {
            self.identity = [IDENTITY_PREFIX, thaw.sandbox_id.as_bytes()].concat();
        }
        Ok(())
    }

    /// Throws away what background processes write, and closes the pipes that they are done with.
    pub(crate) fn drain_abandoned(&mut self) {
        self.abandoned
            .retain(|pipe| self.poller.read(pipe, &mut self.scratch) != Received::End);
    }
}
