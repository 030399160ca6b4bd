//! Runs one context's cells in order, and starts its driver again whenever the next one needs it.

use std::collections::VecDeque;

use keiki_protocol::{Cell, Exit, Failure, JobId, Reason, StartInterpreter};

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
    Cell(Cell),
}

pub(crate) struct Interpreter {
    pub(crate) recipe: StartInterpreter,
    pub(crate) driver: Option<Driver>,
    /// The job to which the driver's output and its next answer belong.
    current: Option<JobId>,
    /// A cell that is current only because the driver is starting for it stays at the front.
    queue: VecDeque<(JobId, Task)>,
    /// Whether the driver has died between cells, which the next is to report.
    has_died_idle: bool,
}

impl Interpreter {
    pub(crate) fn new(recipe: StartInterpreter) -> Self {
        Self {
            recipe,
            driver: None,
            current: None,
            queue: VecDeque::new(),
            has_died_idle: false,
        }
    }

    /// Kills the driver, and ends the jobs that were running or waiting.
    pub(crate) fn end(&mut self, jobs: &mut Jobs, guest: &mut Guest) {
        self.dismiss(guest);
        self.has_died_idle = false;
        for id in (self.queue.drain(..).map(|it| it.0)).chain(self.current.take()) {
            if let Some(job) = jobs.get_mut(&id) {
                job.finish(Ok(Exit {
                    interpreter_ended: true,
                    ..signalled(libc::SIGKILL)
                }));
            }
        }
    }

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
            job.finish(Ok(signalled(signal)));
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
            let Some(job) = jobs.get_mut(&id) else {
                continue;
            };
            match self.begin(id, task, job, guest) {
                Ok(()) => self.current = Some(id),
                Err(failure) => job.finish(Err(failure)),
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
        driver.process.forward_output(job, host, guest);
        let was_starting = driver.is_starting();
        let answer = driver.listen(job, guest);
        let death = driver.check();
        let end = match (answer, death) {
            (Some(_), None)
                if was_starting && self.queue.front().is_some_and(|(next, _)| *next == id) =>
            {
                self.current = None;
                return;
            }
            (_, Some(exit)) if was_starting && exit.status() == 0 => Err(failure(
                "the interpreter exited before it was ready; keiki needs Python 3.9 or Node.js 18, or later",
            )),
            (_, Some(exit)) => Ok(Exit {
                interpreter_ended: true,
                ..exit
            }),
            (Some(answer), None) => answer,
            (None, None) => return,
        };
        driver.process.collect_output(job, guest);
        job.finish(end.map(|exit| Exit {
            interpreter_restarted: std::mem::take(&mut self.has_died_idle),
            ..exit
        }));
        self.current = None;
        self.withdraw(id);
        self.bury(guest);
    }

    fn idle(&mut self, guest: &mut Guest) {
        if let Some(driver) = &mut self.driver {
            driver.ignore(guest);
            self.has_died_idle |= driver.has_crashed();
        }
        self.bury(guest);
    }

    fn begin(
        &mut self,
        id: JobId,
        task: Task,
        job: &mut Job,
        guest: &mut Guest,
    ) -> Result<(), Failure> {
        let (user, warmth) = match &task {
            Task::Start(recipe) => {
                self.recipe.clone_from(recipe);
                ("", Warmth::Warm)
            }
            Task::Cell(cell) => (cell.user.as_str(), Warmth::Cold),
        };
        let user = if user.is_empty() {
            &self.recipe.user
        } else {
            user
        };
        if let (Task::Cell(cell), Some(driver)) = (&task, &mut self.driver)
            && driver.suits(user)?
        {
            return driver.run(cell, &mut job.input, guest);
        }

        let user = user.to_owned();
        self.dismiss(guest);
        self.driver = Some(Driver::start(&self.recipe, user, warmth, guest)?);
        if matches!(task, Task::Cell(_)) {
            self.queue.push_front((id, task));
        }
        Ok(())
    }

    fn dismiss(&mut self, guest: &mut Guest) {
        if let Some(Driver { mut process, .. }) = self.driver.take() {
            process.kill(Reason::Signal);
            process.release(guest);
        }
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

fn signalled(signal: i32) -> Exit {
    Exit {
        reason: Reason::Signal.into(),
        signal: signal.cast_unsigned(),
        ..Exit::default()
    }
}
