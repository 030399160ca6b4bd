//! Snapshots of a running sandbox: to store, to fork, and to roll back to.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use keiki_protocol::{Refresh, Request};
use keiki_snapshot::{Contents, Draft, Layer, PAGE_SIZE, PageSet, Part, byte_range};
use keiki_vmm::{Saved, workspace_state};
use keiki_workspace::{State, choose_packs, write_pack};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};

use crate::disk::{Disk, read_only, scratch_file};
use crate::layout::Layout;
use crate::metadata::{Metadata, Surroundings};
use crate::origin::Taking;
use crate::sandbox::socket_pair;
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
    /// Saves the machine, its disk and its workspace as a new snapshot in `directory`, and lets it go on.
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
        let taken = self.take_in_memory();
        let released = self.release_disk(taken.as_ref().ok().map(|it| &it.0));
        let (snapshot, taking) = taken?;
        released?;
        let live = Some((self.attachment.clone(), self.network()));
        Snapshot::taken(&self.origin.home, snapshot, live, taking)
    }

    /// Leaves the disk sealed.
    fn take_in_memory(&mut self) -> Result<(keiki_snapshot::Snapshot, Taking)> {
        let (mut memory, also) = self.memory().foundation(false);
        let captured = self.capture(also).and_then(|(file, mut saved, pause)| {
            memory.push(std::mem::take(&mut saved.layer), Part::unnamed(file))?;
            if saved.is_mapped {
                self.note_remap(&memory);
            }
            let state = workspace_state(&saved.state)?;
            let packs = self.pack_in_scratch(&state)?;
            Ok((saved, state, packs, pause))
        });
        let released = self.monitor.release();
        let (saved, state, packs, pause) = captured?;
        released?;
        if let Some(file) = memory.files().last() {
            // Not even the monitor that filled it can change what its forks see.
            let seals = SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW;
            fs::fcntl_add_seals(file, seals).map_err(Error::system("seal a snapshot's memory"))?;
        }
        self.packs.clone_from(&packs);
        let snapshot = keiki_snapshot::Snapshot {
            directory: None,
            contents: self.contents(saved.state, &state, pause.jobs, Vec::new())?,
            memory,
            disk: self.disk_in_scratch(saved.disk)?,
            packs,
        };
        Ok((snapshot, pause.taking))
    }

    /// Makes `count` independent copies of this sandbox as it is now. Each has its own branch of
    /// the workspace and its own randomness, and can [attach](Self::attach) to the running jobs.
    pub fn fork(&mut self, count: usize) -> Result<Vec<Self>> {
        let (snapshot, options) = (self.snapshot()?, Options::default());
        (0..count).map(|_| snapshot.spawn(&options)).collect()
    }

    /// Puts the machine, its disk and its workspace back as they were in `snapshot`, which must have
    /// been taken of this sandbox or be the one that it came from. The guest need not be answering.
    ///
    /// Jobs and connections are dropped; the snapshot's jobs can be [attached](Self::attach) to.
    /// The network policy stays as it is now.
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
        let (near, far) = socket_pair()?;
        let differences = self.memory().differences(&target.snapshot.memory);
        let is_recent = is_own && target.taking.is_some_and(|it| it.remaps == self.remaps);
        let disk = Disk::over(target.snapshot.disk.as_ref(), &self.origin.home)?;
        let (socket, copy) = (far.as_fd(), disk.as_ref().map(Disk::for_monitor));
        if (self.monitor).roll_back(&target.snapshot, differences, is_recent, socket, copy)? {
            self.note_remap(&target.snapshot.memory);
        }
        self.disk = disk;
        self.session = Session::new(near);
        self.begin_from(target)?;
        self.set_network(&self.network())?;
        self.arrange(&target.surroundings.layout)
    }

    pub(crate) fn write_snapshot(&mut self, directory: &Path) -> Result<Snapshot> {
        self.check_alive()?;
        let taken = self.take_to_directory(directory);
        let released = self.release_disk(taken.as_ref().ok().map(|it| &it.0));
        let (stored, taking) = taken?;
        released?;
        Snapshot::taken(&self.origin.home, stored, None, taking)
    }

    /// Leaves the disk sealed.
    fn take_to_directory(
        &mut self,
        directory: &Path,
    ) -> Result<(keiki_snapshot::Snapshot, Taking)> {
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
        let ((mut saved, state, served), pause) = packed?;
        released?;

        if !state.served_is_complete() {
            return Err(Error::Invalid(
                "the guest has read too many of the host's files for a snapshot to keep track of"
                    .into(),
            ));
        }
        let served = served.unwrap_or_else(|| served::record(&state, &self.attachment));
        foundation.hide(&saved.free, &mut saved.layer);
        draft.add_layer(&file, saved.layer)?;
        if let Some(disk) = self.live_disk(saved.disk)? {
            draft.write_disk(&disk)?;
        }
        draft.commit(&self.contents(saved.state, &state, pause.jobs, served)?)?;
        let stored = keiki_snapshot::Snapshot::open(directory)?;
        self.packs.clone_from(&stored.packs);
        Ok((stored, pause.taking))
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
        self.monitor.stage(&file, pages.clone(), also)?;
        let (saved, pause) = self.while_frozen(|this| Ok(this.monitor.capture()?))?;
        // The guest may have given pages back meanwhile. Any that stay only take space.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        for bytes in (pages.difference(&saved.layer.data).runs().iter()).map(byte_range) {
            let _ = fs::fallocate(&file, punch, bytes.start as u64, bytes.len() as u64);
        }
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
        let sorted = self.sort_packs(state, |_| true)?;
        let file = scratch_file(&self.origin.home)?;
        let is_needed = self.fill_pack(state, &sorted, &file)?;
        let [mut packs, _] = sorted;
        if is_needed {
            packs.push(read_only(&file)?);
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
            cells: self.session.cells(),
            pristine: false,
            policy: self.policy().as_ref().clone(),
            trusted: self.trusted.clone(),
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
