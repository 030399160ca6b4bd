//! Tests that write a project's files, read its recipe, and look at the plan.

mod copy;
mod dockerfile;
mod input;
mod toml;

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use crate::{Action, Copy, Plan, ReadOptions, Recipe, Result, Settings};

/// A context, in a directory that has room for files outside it.
struct Project(tempfile::TempDir);

impl Project {
    /// Each file holds its own name.
    fn new(files: &[&str]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        fs::create_dir(project.path("")).unwrap();
        files.iter().for_each(|name| project.write(name, name));
        project
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0
            .path()
            .canonicalize()
            .unwrap()
            .join("context")
            .join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Keeps the recipe outside the context, so that no copy includes it.
    fn read_with(
        &self,
        name: &str,
        text: impl AsRef<[u8]>,
        args: &[(&str, &str)],
    ) -> Result<Recipe> {
        let file = self.0.path().join(name);
        fs::write(&file, text).unwrap();
        let build_args = args
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        let options = ReadOptions {
            stock: &["python", "node"],
            context: Some(self.path("")),
            build_args: build_args.collect(),
        };
        Recipe::read(&file, &options)
    }

    fn plan(&self, name: &str, text: impl AsRef<[u8]>) -> Result<Plan> {
        self.read_with(name, text, &[])?.plan(Settings::default())
    }

    /// The plan of a Dockerfile whose first line is `FROM scratch`.
    fn docker(&self, lines: &str) -> Plan {
        self.plan("Dockerfile", format!("FROM scratch\n{lines}"))
            .unwrap()
    }

    fn copy(&self, lines: &str) -> Copy {
        last_copy(self.docker(lines))
    }

    #[track_caller]
    fn refuses(&self, name: &str, text: impl AsRef<[u8]>, line: usize, words: &str) {
        let message = self.plan(name, text).expect_err(words).to_string();
        assert!(
            message.contains(&format!("{name}:{line}: ")),
            "not line {line}: {message}"
        );
        assert!(message.contains(words), "no {words:?} in: {message}");
    }
}

fn last_copy(mut plan: Plan) -> Copy {
    match plan.steps.pop().unwrap().action {
        Action::Copy(copy) => copy,
        other => panic!("{other:?}"),
    }
}

/// Each step in a line, without the environment.
fn outline(plan: &Plan) -> Vec<String> {
    let lines = plan.steps.iter().map(|step| match &step.action {
        Action::Run {
            argv,
            user,
            workdir,
            ..
        } => format!("{user}@{workdir} {}", argv.join("|")),
        Action::Directory { path, owner } => format!("{owner}@mkdir {path}"),
        Action::Copy(copy) => format!("{}@copy {}", copy.owner(), copy.destination().display()),
    });
    lines.collect()
}

/// Each command's environment, without `PATH`.
fn environments(plan: &Plan) -> Vec<String> {
    let lines = plan.steps.iter().filter_map(|step| {
        let Action::Run { env, .. } = &step.action else {
            return None;
        };
        let own = env
            .iter()
            .map(String::as_str)
            .filter(|entry| !entry.starts_with("PATH="));
        Some(own.collect::<Vec<_>>().join(" "))
    });
    lines.collect()
}

struct Member {
    name: String,
    header: tar::Header,
    /// Its content, or a link's target.
    text: String,
}

fn tar_of(copy: &Copy, into_directory: bool) -> Vec<u8> {
    let mut bytes = Vec::new();
    copy.write_tar(into_directory, &mut bytes).unwrap();
    bytes
}

fn members(copy: &Copy, into_directory: bool) -> Vec<Member> {
    let bytes = tar_of(copy, into_directory);
    let mut archive = tar::Archive::new(bytes.as_slice());
    let members = archive.entries().unwrap().map(|entry| {
        let mut entry = entry.unwrap();
        let mut text = entry.link_name_bytes().unwrap_or_default().into_owned();
        entry.read_to_end(&mut text).unwrap();
        Member {
            name: String::from_utf8_lossy(&entry.path_bytes()).into(),
            header: entry.header().clone(),
            text: String::from_utf8_lossy(&text).into(),
        }
    });
    members.collect()
}

fn names(copy: &Copy) -> String {
    let names = members(copy, false).into_iter().map(|member| member.name);
    names.collect::<Vec<_>>().join(" ")
}
