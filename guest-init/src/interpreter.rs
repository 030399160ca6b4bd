//! Runs cells one at a time, in order, and starts Python again whenever the next one needs it.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use keiki_protocol::{Cell, Exit, Failure, JobId, Reason, StartInterpreter};

use crate::command::{check_environment, check_text};
use crate::connection::Connection;
use crate::driver::{Driver, Warmth};
use crate::error::failure;
use crate::guest::Guest;
use crate::job::{Job, Jobs};

/// The signals that end a job which is still waiting its turn. Others pass it by.
const CANCELLING_SIGNALS: [i32; 5] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGKILL,
    libc::SIGTERM,
];

/// Work for the interpreter.
pub(crate) enum Task {
    Start(StartInterpreter),
    Cell { cell: Cell, stdin: Option<OwnedFd> },
}

impl Task {
    /// Checks what the driver takes on trust.
    pub(crate) fn cell(cell: Cell, stdin: Option<OwnedFd>) -> Result<Self, Failure> {
        check_environment(&cell.env)?;
        for text in [&cell.file_name, &cell.directory]
            .into_iter()
            .chain(&cell.args)
        {
            check_text(text)?;
        }
        Ok(Self::Cell { cell, stdin })
    }
}

#[derive(Default)]
pub(crate) struct Interpreter {
    recipe: Option<StartInterpreter>,
    pub(crate) driver: Option<Driver>,
    /// The job to which the driver's output and its next answer belong.
    current: Option<JobId>,
    /// A cell that is current only because Python is starting for it stays at the front.
    queue: VecDeque<(JobId, Task)>,
}

impl Interpreter {
    pub(crate) fn submit(&mut self, id: JobId, task: Task) {
        self.queue.push_back((id, task));
    }

    /// Signals a job, if it is the interpreter's. SIGKILL takes the descendants along.
    pub(crate) fn signal(&mut self, id: JobId, job: &mut Job, signal: i32) {
        if let Some(driver) = self.driver.as_mut().filter(|_| self.current == Some(id)) {
            match signal {
                libc::SIGKILL => driver.process.kill(Reason::Signal),
                _ => driver.signal(signal),
            }
        } else if CANCELLING_SIGNALS.contains(&signal) && self.withdraw(id) {
            job.finish(Ok(Exit {
                reason: Reason::Signal.into(),
                code: 0,
                signal: signal.cast_unsigned(),
            }));
        }
    }

    /// Moves the current job on, and begins the next once that has ended.
    pub(crate) fn advance(
        &mut self,
        jobs: &mut Jobs,
        host: Option<&mut Connection>,
        guest: &mut Guest,
    ) {
        match self.current.and_then(|id| Some((id, jobs.get_mut(&id)?))) {
            Some((id, job)) => self.attend(id, job, host, guest),
            None => self.idle(guest),
        }
        while self.current.is_none()
            && let Some((id, task)) = self.queue.pop_front()
        {
            match (self.begin(id, task, guest), jobs.get_mut(&id)) {
                (Ok(()), _) => self.current = Some(id),
                (Err(failure), Some(job)) => job.finish(Err(failure)),
                (Err(_), None) => {}
            }
        }
    }

    fn attend(
        &mut self,
        id: JobId,
        job: &mut Job,
        host: Option<&mut Connection>,
        guest: &mut Guest,
    ) {
        let Some(driver) = &mut self.driver else {
            return;
        };
        if let Some(host) = host {
            driver.process.forward_output(job, host, guest);
        }
        let was_starting = driver.is_starting();
        let answer = driver.listen(job, &mut guest.poller);
        let death = driver.process.check();
        let end = match (answer, death) {
            (Some(_), None)
                if was_starting && self.queue.front().is_some_and(|(next, _)| *next == id) =>
            {
                self.current = None;
                return;
            }
            (_, Some(exit)) if was_starting && exit.status() == 0 => Err(failure(
                "the interpreter exited before it was ready; is it Python 3.9 or later?",
            )),
            (_, Some(exit)) => Ok(exit),
            (Some(answer), None) => answer,
            (None, None) => return,
        };
        driver.process.collect_output(job, guest);
        job.finish(end);
        self.current = None;
        self.withdraw(id);
        self.bury(guest);
    }

    fn idle(&mut self, guest: &mut Guest) {
        if let Some(driver) = &mut self.driver {
            driver.process.discard_output(guest);
        }
        self.bury(guest);
    }

    fn begin(&mut self, id: JobId, task: Task, guest: &mut Guest) -> Result<(), Failure> {
        let (user, warmth) = match &task {
            Task::Start(recipe) => {
                self.recipe = Some(recipe.clone());
                ("", Warmth::Warm)
            }
            Task::Cell { cell, .. } => (cell.user.as_str(), Warmth::Cold),
        };
        let recipe = self
            .recipe
            .as_ref()
            .ok_or_else(|| failure("no interpreter has been started"))?;
        let user = if user.is_empty() { &recipe.user } else { user };
        if let (Task::Cell { cell, stdin }, Some(driver)) = (&task, &mut self.driver)
            && driver.suits(user)?
        {
            return driver.run(cell, stdin.as_ref(), guest);
        }

        if let Some(Driver { mut process, .. }) = self.driver.take() {
            process.kill(Reason::Signal);
            process.release(guest);
        }
        self.driver = Some(Driver::start(recipe, user, warmth, guest)?);
        if matches!(task, Task::Cell { .. }) {
            self.queue.push_front((id, task));
        }
        Ok(())
    }

    /// Lets go of a driver that has died.
    fn bury(&mut self, guest: &mut Guest) {
        if let Some(driver) = self
            .driver
            .take_if(|driver| driver.process.check().is_some())
        {
            driver.process.release(guest);
        }
    }

    /// Takes a job out of the queue, and says whether it was there.
    fn withdraw(&mut self, id: JobId) -> bool {
        let place = self.queue.iter().position(|(queued, _)| *queued == id);
        place.and_then(|place| self.queue.remove(place)).is_some()
    }
}
