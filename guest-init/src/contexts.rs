//! The guest's interpreters, by language and name. Each has its own process and its own queue.

use keiki_protocol::{Cell, Context, Exit, Failure, JobId, MAX_CONTEXTS, StartInterpreter};

use crate::command::{check_environment, check_text};
use crate::connection::Connection;
use crate::driver::Driver;
use crate::error::failure;
use crate::guest::Guest;
use crate::interpreter::{Interpreter, Task};
use crate::job::{Job, Jobs};

const MAX_NAME_BYTES: usize = 128;

/// A language's unnamed context stays for good, since it says how to start the others.
#[derive(Default)]
pub(crate) struct Contexts(Vec<(Context, Interpreter)>);

impl Contexts {
    pub(crate) fn start(
        &mut self,
        id: JobId,
        recipe: StartInterpreter,
        job: &mut Job,
    ) -> Result<(), Failure> {
        let interpreter = self.find_or_add(unnamed(recipe.language), |_| Ok(recipe.clone()))?;
        if recipe.lazy {
            interpreter.recipe = recipe;
            job.finish(Ok(Exit::default()));
        } else {
            interpreter.submit(id, Task::Start(recipe));
        }
        Ok(())
    }

    pub(crate) fn run(&mut self, id: JobId, mut cell: Cell, job: &mut Job) -> Result<(), Failure> {
        // The driver takes these on trust.
        check_environment(&cell.env)?;
        let paths = [&cell.file_name, &cell.directory].into_iter();
        paths.chain(&cell.args).try_for_each(|it| check_text(it))?;

        let context = cell.context.take().unwrap_or_default();
        let language = context.language;
        let interpreter = self.find_or_add(context, |all| {
            let first = all.0.iter().find(|it| it.0 == unnamed(language));
            let recipe = first.map(|(_, it)| it.recipe.clone());
            recipe.ok_or_else(|| failure("no interpreter has been started"))
        })?;
        if cell.stdin {
            job.input.expect();
        }
        interpreter.submit(id, Task::Cell(cell));
        Ok(())
    }

    fn find_or_add(
        &mut self,
        context: Context,
        recipe: impl FnOnce(&Self) -> Result<StartInterpreter, Failure>,
    ) -> Result<&mut Interpreter, Failure> {
        let (place, count) = (self.0.iter().position(|it| it.0 == context), self.0.len());
        if place.is_none() && count < MAX_CONTEXTS && context.name.len() <= MAX_NAME_BYTES {
            self.0.push((context, Interpreter::new(recipe(self)?)));
        }
        let found = self.0.get_mut(place.unwrap_or(count));
        found.map(|it| &mut it.1).ok_or_else(|| {
            failure(format_args!(
                "a guest has at most {MAX_CONTEXTS} contexts, with names of up to {MAX_NAME_BYTES} bytes"
            ))
        })
    }

    pub(crate) fn end(&mut self, context: &Context, jobs: &mut Jobs, guest: &mut Guest) {
        self.0.retain_mut(|(name, interpreter)| {
            if name == context {
                interpreter.end(jobs, guest);
            }
            name != context || name.name.is_empty()
        });
    }

    pub(crate) fn signal(&mut self, id: JobId, job: &mut Job, signal: i32) {
        (self.0.iter_mut()).for_each(|(_, it)| it.signal(id, job, signal));
    }

    pub(crate) fn advance(
        &mut self,
        jobs: &mut Jobs,
        mut host: Option<&mut Connection>,
        guest: &mut Guest,
    ) {
        (self.0.iter_mut()).for_each(|(_, it)| it.advance(jobs, host.as_deref_mut(), guest));
    }

    pub(crate) fn drivers(&mut self) -> impl Iterator<Item = &mut Driver> {
        self.0.iter_mut().filter_map(|(_, it)| it.driver.as_mut())
    }

    pub(crate) fn names(&self) -> Vec<Context> {
        let in_use = (self.0.iter())
            .filter(|(it, interpreter)| !it.name.is_empty() || interpreter.driver.is_some());
        in_use.map(|it| it.0.clone()).collect()
    }
}

fn unnamed(language: i32) -> Context {
    let name = String::new();
    Context { language, name }
}
