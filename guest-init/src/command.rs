//! Checks a request to run a program, and fills in what it leaves unsaid.

use std::borrow::Cow;
use std::ffi::CString;
use std::io;
use std::os::fd::BorrowedFd;

use keiki_protocol::{Exec, Failure, FailureClass};
use rustix::process::Pid;

use crate::account::{Account, Credentials};
use crate::boot::WORKSPACE;
use crate::error::{classed_failure, failure};
use crate::sys::spawn::{Plan, Step, spawn};

const DEFAULT_PATH: &[u8] = b"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_TERM: &[u8] = b"TERM=xterm-256color";

/// A program that is ready to start.
pub(crate) struct Command {
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    directory: CString,
    has_terminal: bool,
    pub(crate) credentials: Credentials,
}

impl Command {
    /// `own` are the guest's entries for the environment, over which the request's are laid.
    pub(crate) fn new(exec: &Exec, account: Account, own: Vec<Vec<u8>>) -> Result<Self, Failure> {
        let program = exec
            .argv
            .first()
            .ok_or_else(|| failure("the command is empty"))?;
        check_environment(&exec.env)?;
        let mut defaults = vec![
            DEFAULT_PATH.to_vec(),
            format!("HOME={}", account.home).into(),
        ];
        defaults.extend(own);
        defaults.extend(exec.terminal.map(|_| DEFAULT_TERM.to_vec()));
        if let Some(name) = account.name {
            defaults.extend([
                format!("USER={name}").into(),
                format!("LOGNAME={name}").into(),
            ]);
        }
        let env = last_of_each_name(defaults.iter().chain(&exec.env).map(Vec::as_slice));
        let path = env.iter().find_map(|entry| entry.strip_prefix(b"PATH="));
        Ok(Self {
            candidates: c_strings(&candidates(program, path.unwrap_or_default()))?,
            argv: c_strings(&exec.argv)?,
            env: c_strings(&env)?,
            directory: c_string(&working_directory(&exec.directory))?,
            has_terminal: exec.terminal.is_some(),
            credentials: account.credentials,
        })
    }

    /// Starts the program in `cgroup`, with `descriptors` numbered from zero.
    pub(crate) fn spawn(
        &self,
        descriptors: &[BorrowedFd<'_>],
        cgroup: BorrowedFd<'_>,
    ) -> Result<Pid, Failure> {
        let Self {
            candidates,
            argv,
            env,
            directory,
            has_terminal,
            credentials,
        } = self;
        spawn(&Plan {
            candidates,
            argv,
            env,
            directory,
            credentials,
            descriptors,
            has_terminal: *has_terminal,
            cgroup,
        })
        .map_err(|(step, error)| self.explain(step, &error))
    }

    fn explain(&self, step: Step, error: &io::Error) -> Failure {
        let program = self
            .argv
            .first()
            .map(|name| name.to_string_lossy())
            .unwrap_or_default();
        let cannot_run =
            |class| classed_failure(class, format_args!("cannot run {program}: {error}"));
        match (step, error.kind()) {
            (Step::Create, _) | (Step::Execute, io::ErrorKind::OutOfMemory) => {
                cannot_run(FailureClass::Setup)
            }
            (Step::BecomeUser, _) => failure(format_args!(
                "cannot become user {}: {error}",
                self.credentials.uid.as_raw()
            )),
            (Step::EnterDirectory, _) => failure(format_args!(
                "cannot enter {}: {error}",
                self.directory.to_string_lossy()
            )),
            (Step::Execute, io::ErrorKind::NotFound) => cannot_run(FailureClass::NotFound),
            (Step::Execute, _) => cannot_run(FailureClass::NotExecutable),
        }
    }
}

/// The absolute form of a request's directory.
pub(crate) fn working_directory(directory: &[u8]) -> Cow<'_, [u8]> {
    match directory {
        [] => WORKSPACE.as_bytes().into(),
        [b'/', ..] => directory.into(),
        _ => [WORKSPACE.as_bytes(), b"/", directory].concat().into(),
    }
}

/// Refuses entries that are not `NAME=VALUE`.
pub(crate) fn check_environment(env: &[Vec<u8>]) -> Result<(), Failure> {
    env.iter().try_for_each(|entry| match name_of(entry).len() {
        length if length > 0 && length < entry.len() => check_text(entry),
        _ => Err(failure(format_args!(
            "the environment entry \"{}\" is not NAME=VALUE",
            entry.escape_ascii()
        ))),
    })
}

/// Refuses what cannot be a C string.
pub(crate) fn check_text(text: &[u8]) -> Result<(), Failure> {
    if text.contains(&0) {
        Err(holds_nul())
    } else {
        Ok(())
    }
}

fn holds_nul() -> Failure {
    failure("an argument, a path or the environment holds a NUL byte")
}

fn c_string(text: &[u8]) -> Result<CString, Failure> {
    CString::new(text).map_err(|_| holds_nul())
}

fn c_strings(texts: &[impl AsRef<[u8]>]) -> Result<Vec<CString>, Failure> {
    texts.iter().map(|text| c_string(text.as_ref())).collect()
}

fn name_of(entry: &[u8]) -> &[u8] {
    entry.split(|byte| *byte == b'=').next().unwrap_or_default()
}

fn last_of_each_name<'a>(entries: impl DoubleEndedIterator<Item = &'a [u8]>) -> Vec<&'a [u8]> {
    let mut entries: Vec<_> = entries.rev().collect();
    entries.sort_by_key(|entry| name_of(entry));
    entries.dedup_by_key(|entry| name_of(entry));
    entries
}

/// Where to look for `program`. An empty part of `path` means the working directory.
fn candidates(program: &[u8], path: &[u8]) -> Vec<Vec<u8>> {
    if program.is_empty() || program.contains(&b'/') {
        return vec![program.to_vec()];
    }
    let beneath = |directory: &[u8]| match directory {
        [] => program.to_vec(),
        _ => [directory, b"/", program].concat(),
    };
    path.split(|byte| *byte == b':').map(beneath).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(argv: &[&str], env: &[&str], directory: &str) -> Result<Command, Failure> {
        let bytes = |texts: &[&str]| texts.iter().map(|text| text.as_bytes().to_vec()).collect();
        let exec = Exec {
            argv: bytes(argv),
            env: bytes(env),
            directory: directory.into(),
            ..Exec::default()
        };
        let account = Account {
            name: Some("ana".into()),
            home: "/ana".into(),
            ..Account::find("0")?
        };
        Command::new(&exec, account, vec![b"ID=7".into()])
    }

    #[test]
    fn the_request_overrides_defaults_and_its_own_earlier_entries() {
        let env = command(&["sh"], &["A=1", "PATH=/x", "A=2=3"], "")
            .unwrap()
            .env;
        assert_eq!(
            env,
            [
                c"A=2=3",
                c"HOME=/ana",
                c"ID=7",
                c"LOGNAME=ana",
                c"PATH=/x",
                c"USER=ana"
            ]
            .map(CString::from)
        );
    }

    #[test]
    fn only_a_bare_name_is_looked_up_in_the_jobs_own_path() {
        let places = |program| {
            command(&[program], &["PATH=/x::/y"], "")
                .unwrap()
                .candidates
        };
        assert_eq!(places("sh"), [c"/x/sh", c"sh", c"/y/sh"].map(CString::from));
        assert_eq!(places("./sh"), [CString::from(c"./sh")]);
    }

    #[test]
    fn directories_start_from_the_workspace() {
        for (asked, entered) in [
            ("", c"/workspace"),
            ("src", c"/workspace/src"),
            ("/tmp", c"/tmp"),
        ] {
            assert_eq!(
                command(&["sh"], &[], asked).unwrap().directory.as_c_str(),
                entered
            );
        }
    }

    #[test]
    fn what_the_kernel_could_not_be_told_is_refused() {
        for refused in [
            command(&[], &[], ""),
            command(&["a\0b"], &[], ""),
            command(&["sh"], &["NAME"], ""),
            command(&["sh"], &["=value"], ""),
            command(&["sh"], &[], "/\0"),
        ] {
            assert_eq!(refused.err().map(|failure| failure.status()), Some(125));
        }
    }
}
