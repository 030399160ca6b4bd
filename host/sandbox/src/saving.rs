//! Snapshots of a running sandbox: to store, to fork, and to roll back to.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use keiki_protocol::{Refresh, Request};
use keiki_snapshot::{Contents, Draft, Layer, PAGE_SIZE, PageSet, Part, byte_range};
use keiki_vmm::{Saved, workspace_state};
use keiki_workspace::{State, choose_packs, write_pack};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::layout::Layout;
use crate::metadata::{Metadata, Surroundings};
use crate::origin::Taking;
use crate::served::{self, Served};
use crate::session::{Answer, Session};
use crate::{Error, Options, Result, Sandbox, Snapshot, WorkspaceMode};

/// How long a guest may take to freeze.
const FREEZE_TIME: Duration = Duration::from_secs(60);

/// The moment at which a guest stood still.
struct Pause {
    jobs: Vec<u32>,
    taking: Taking,
}

impl Sandbox {
    /// Saves the machine and its workspace as a new snapshot in `directory`, and lets it go on.
    ///
    /// Only what has changed since the template is written. The snapshot needs its template's root
    /// image, which from now on outlives the template.
    pub fn save(&mut self, directory: &Path) -> Result<Snapshot> {
        self.origin.metadata.root.keep_image(&self.origin.home)?;
        self.write_snapshot(directory)
    }

    /// Takes a snapshot that is held in memory, to [spawn](Snapshot::spawn) forks from or to
    /// [roll back](Self::rollback) to. It lasts as long as its handles and its forks do.
    pub fn snapshot(&mut self) -> Result<Snapshot> {
        self.ensure_branchable("forked")?;
        self.wake()?;
        let (mut memory, also) = self.memory().foundation(false);
        let captured = self.capture(also).and_then(|(file, mut saved, pause)| {
            memory.push(std::mem::take(&mut saved.layer), Part::unnamed(file))?;
            if saved.is_mapped {
                self.note_remap(&memory);
            }
            let state = workspace_state(&saved.state)?;
            let packs = self.pack_in_scratch(&state)?;
            Ok((saved.state, state, packs, pause))
        });
        let released = self.monitor.release();
        let (machine, state, packs, pause) = captured?;
        released?;
        if let Some(file) = memory.files().last() {
            // Not even the monitor that filled it can change what its forks see.
            let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW;
            fs::fcntl_add_seals(file, seals).map_err(Error::system("seal a snapshot's memory"))?;
        }
        self.packs.clone_from(&packs);
        let snapshot = keiki_snapshot::Snapshot {
            directory: None,
            contents: self.contents(machine, &state, pause.jobs, Vec::new())?,
            memory,
            packs,
        };
        let attachment = Some(self.attachment.clone());
        Snapshot::taken(&self.origin.home, snapshot, attachment, pause.taking)
    }

    /// Makes `count` independent copies of this sandbox as it is now. Each has its own branch of
    /// the workspace and its own randomness, and can [attach](Self::attach) to the running jobs.
    pub fn fork(&mut self, count: usize) -> Result<Vec<Self>> {
        let (snapshot, options) = (self.snapshot()?, Options::default());
        (0..count).map(|_| snapshot.spawn(&options)).collect()
    }

    /// Puts the machine and its workspace back as they were in `snapshot`, which must have been
    /// taken of this sandbox or be the one that it came from. The guest need not be answering.
    ///
    /// Jobs and connections are dropped; the snapshot's jobs can be [attached](Self::attach) to.
    pub fn rollback(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.ensure_branchable("rolled back")?;
        let target = &snapshot.0;
        let is_own = target.metadata.sandbox == self.id();
        if !is_own && !std::sync::Arc::ptr_eq(target, &self.origin) {
            return Err(Error::Invalid(
                "a sandbox rolls back only to its own snapshots, and to the one that it came from"
                    .into(),
            ));
        }
        let (near, far) = UnixStream::pair().map_err(Error::system("create a socket pair"))?;
        let differences = self.memory().differences(&target.snapshot.memory);
        let is_recent = is_own && target.taking.is_some_and(|it| it.remaps == self.remaps);
        if (self.monitor).roll_back(&target.snapshot, differences, is_recent, far.as_fd())? {
            self.note_remap(&target.snapshot.memory);
        }
        self.session = Session::new(near);
        self.begin_from(target)?;
        self.arrange(&target.surroundings.layout)
    }

    pub(crate) fn write_snapshot(&mut self, directory: &Path) -> Result<Snapshot> {
        self.check_alive()?;
        let (foundation, also) = self.memory().foundation(true);
        let mut draft = Draft::new(directory, foundation.map().pages)?;
        draft.inherit(&foundation)?;
        let file = draft.create_layer()?;

        // A guest that writes through would go on to change the files.
        let writes_through = self.attachment.layout.mode == WorkspaceMode::WriteThrough;
        if writes_through {
            // So would the writeback of its shared mappings.
            self.wake()?;
            self.session
                .tell(&Request::Refresh(Refresh { flush: true }));
        }
        let written = self.while_frozen(|this| {
            let saved = this.monitor.save(&file, also)?;
            let state = workspace_state(&saved.state)?;
            let served = writes_through.then(|| served::record(&state, &this.attachment));
            Ok((saved, state, served))
        });
        let packed = written.and_then(|it| self.pack_in_draft(&it.0.1, &mut draft).map(|()| it));
        let released = self.monitor.release();
        let ((saved, state, served), pause) = packed?;
        released?;

        if !state.served_is_complete() {
            return Err(Error::Invalid(
                "the guest has read too many of the host's files for a snapshot to keep track of"
                    .into(),
            ));
        }
        let served = served.unwrap_or_else(|| served::record(&state, &self.attachment));
        draft.add_layer(&file, saved.layer)?;
        draft.commit(&self.contents(saved.state, &state, pause.jobs, served)?)?;
        let stored = keiki_snapshot::Snapshot::open(directory)?;
        self.packs.clone_from(&stored.packs);
        Snapshot::taken(&self.origin.home, stored, None, pause.taking)
    }

    fn ensure_branchable(&self, how: &str) -> Result<()> {
        match self.attachment.layout.mode {
            WorkspaceMode::WriteThrough => Err(Error::Invalid(format!(
                "a sandbox that writes through to the host cannot be {how}; use the mode copy"
            ))),
            _ => self.check_alive(),
        }
    }

    /// Copies the changed pages, and `also` these, to a new file in memory.
    fn capture(&mut self, also: PageSet) -> Result<(File, Saved, Pause)> {
        let ram = PageSet::from(0..self.memory().map().pages);
        let changed = self.monitor.changed_pages()?.intersection(&ram);
        let pages = Layer::cover(&changed.union(&also));
        // Allocated here, the pages do not count against the monitor's cgroup.
        let allocate = || {
            let file = fs::memfd_create(
                "keiki-layer",
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
            )?;
            fs::ftruncate(&file, (ram.len() * PAGE_SIZE) as u64)?;
            for bytes in pages.runs().iter().map(byte_range) {
                let (start, len) = (bytes.start as u64, bytes.len() as u64);
                rustix::io::retry_on_intr(|| {
                    fs::fallocate(&file, FallocateFlags::empty(), start, len)
                })?;
            }
            rustix::io::Result::Ok(File::from(file))
        };
        let file = allocate().map_err(Error::system("allocate a snapshot's memory"))?;
        self.monitor.stage(&file, pages, also)?;
        let (saved, pause) = self.while_frozen(|this| Ok(this.monitor.capture()?))?;
        Ok((file, saved, pause))
    }

    /// Does `work` while the guest's jobs are stopped and the connection is empty both ways.
    fn while_frozen<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Pause)> {
        self.wake()?;
        let began = Instant::now();
        let Some(Answer::Frozen(jobs)) = self.ask(&Request::Freeze, FREEZE_TIME)? else {
            return Err(self.give_up("the guest did not freeze"));
        };
        let done = work(self);
        self.thaw(false)?;
        let (pause, remaps) = (began.elapsed(), self.remaps);
        self.session.flush();
        self.session.extend_deadlines(pause);
        let taking = Taking { pause, remaps };
        Ok((done?, Pause { jobs, taking }))
    }

    /// Of the packs that this sandbox knows and that are `eligible`, those worth keeping for a
    /// snapshot with this `state`, and then all the others.
    fn sort_packs(&self, state: &State, eligible: fn(&Part) -> bool) -> Result<[Vec<Part>; 2]> {
        let (offered, mut others): (Vec<_>, Vec<_>) =
            self.packs.iter().cloned().partition(eligible);
        let chosen = choose_packs(state, &descriptors(&offered))?;
        let mut kept = Vec::new();
        for (index, pack) in offered.into_iter().enumerate() {
            match chosen.contains(&index) {
                true => kept.push(pack),
                false => others.push(pack),
            }
        }
        Ok([kept, others])
    }

    fn fill_pack(
        &self,
        state: &State,
        [kept, others]: &[Vec<Part>; 2],
        file: &File,
    ) -> Result<bool> {
        let (kept, others) = (descriptors(kept), descriptors(others));
        Ok(write_pack(
            state,
            self.open_scratch()?.as_fd(),
            &kept,
            &others,
            file,
        )?)
    }

    fn pack_in_draft(&self, state: &State, draft: &mut Draft) -> Result<()> {
        if !state.needs_data() {
            return Ok(());
        }
        let sorted @ [kept, _] = &self.sort_packs(state, Part::is_stored)?;
        kept.iter().try_for_each(|pack| draft.inherit_pack(pack))?;
        draft.write_pack(|file| self.fill_pack(state, sorted, file))
    }

    fn pack_in_scratch(&self, state: &State) -> Result<Vec<Part>> {
        if !state.needs_data() {
            return Ok(Vec::new());
        }
        let (sorted, scratch) = (
            self.sort_packs(state, |_| true)?,
            self.origin.home.scratch(),
        );
        let file = tempfile::tempfile_in(&scratch).map_err(Error::file("write in", &scratch))?;
        let is_needed = self.fill_pack(state, &sorted, &file)?;
        let [mut packs, _] = sorted;
        if is_needed {
            // Monitors get a descriptor that only reads.
            let reopened = File::open(format!("/proc/self/fd/{}", file.as_raw_fd()));
            packs.push(Part::unnamed(
                reopened.map_err(Error::system("reopen a pack"))?,
            ));
        }
        Ok(packs)
    }

    fn contents(
        &self,
        machine: Vec<u8>,
        workspace: &State,
        jobs: Vec<u32>,
        served: Vec<Served>,
    ) -> Result<Contents> {
        let metadata = Metadata {
            sandbox: self.id().into(),
            saved_at: SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_secs(),
            last_job: self.last_job,
            jobs,
            pristine: false,
            ..self.origin.metadata.clone()
        };
        let mut layout: Layout = self.attachment.layout.clone();
        layout.has_files = workspace.needs_data() || workspace.has_files();
        Ok(Contents {
            state: machine,
            metadata: metadata.encode()?,
            workspace: Surroundings { layout, served }.encode()?,
            working_set: self.origin.snapshot.contents.working_set.clone(),
        })
    }
}

fn descriptors(packs: &[Part]) -> Vec<BorrowedFd<'_>> {
    packs.iter().map(|pack| pack.file().as_fd()).collect()
}
