//! A TOML recipe as settings and instructions.

mod fields;

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use fields::{Document, Field, Table};

use keiki_text::{parse_duration, parse_size};

use crate::copy::Mode;
use crate::error::{Place, Result};
use crate::instruction::{Command, Instruction, Kind, Run, Transfer, check_count};
use crate::limits::VCPUS;
use crate::recipe::{Base, Language, ReadOptions, Ready, Recipe, Start};
use crate::text::quoted;
use crate::word::{Syntax, Word};

const KEYS: [&str; 21] = [
    "base",
    "root",
    "packages",
    "debian",
    "dockerfile",
    "env",
    "user",
    "workdir",
    "workspace_from",
    "language",
    "preload",
    "cpus",
    "memory",
    "disk",
    "kernel",
    "kernel_config",
    "kernel_args",
    "start",
    "ready",
    "ready_timeout",
    "steps",
];
const RUN_KEYS: [&str; 4] = ["run", "user", "workdir", "env"];
const COPY_KEYS: [&str; 4] = ["copy", "to", "owner", "mode"];

/// The host's files that a recipe names. The caller opens them, so that parsing touches no disk.
#[derive(Default)]
pub(crate) struct Named {
    pub(crate) files: Vec<(Place, PathBuf)>,
    pub(crate) dockerfile: Option<(Place, PathBuf)>,
}

impl Named {
    fn file(&mut self, field: Field<'_>, context: &Path) -> Result<PathBuf> {
        let path = context.join(field.text()?);
        self.files.push((field.place(), path.clone()));
        Ok(path)
    }
}

/// Fills in `recipe`, whose context is set.
pub(crate) fn parse(
    file: &Path,
    text: &str,
    options: &ReadOptions,
    recipe: &mut Recipe,
) -> Result<Named> {
    let document = Document::new(file, text);
    let root = document.parse()?;
    let table = document.table(&root);
    if let Some(field) = table.first_unknown(&KEYS) {
        let in_step = RUN_KEYS.contains(&field.key) || COPY_KEYS.contains(&field.key);
        return Err(if in_step {
            field.expected("in a step; put [[steps]] on the line above")
        } else {
            field.unknown(&KEYS)
        });
    }
    // First, since a setting that strayed below a step explains why it seems to be missing.
    recipe.instructions = instructions(&table)?;

    let mut named = Named::default();
    let debian = if table.get("packages").is_some() {
        "packages"
    } else {
        "debian"
    };
    let Some(field) = table.one_of(&["base", "root", "dockerfile", debian])? else {
        let message = r#"there is no base; add base = "IMAGE", or root, packages or dockerfile"#;
        return Err(document.place(0).blame(message));
    };
    if field.key == "dockerfile" {
        named.dockerfile = Some((field.place(), recipe.context.join(field.text()?)));
    } else {
        let base = match field.key {
            "base" => {
                field.parsed(|name| Base::named(name, options.stock).checked(options.stock))?
            }
            "root" => Base::Root(named.file(field, &recipe.context)?),
            _ => Base::Debian {
                suite: table.read("debian", |it| it.parsed(debian_name))?,
                packages: table.read("packages", packages)?.unwrap_or_default(),
            },
        };
        recipe.declare(base, field.place());
    }

    recipe.workspace_from = table.read("workspace_from", |it| match it.text()? {
        path if path.starts_with('/') => Ok(path.into()),
        _ => Err(it.expected(r#"an absolute path in the image, such as "/testbed""#)),
    })?;
    recipe.language = table.read("language", |it| it.parsed(str::parse))?;
    recipe.preload = table.read("preload", |it| match it.texts()? {
        modules if modules.is_empty() || recipe.language != Some(Language::None) => Ok(modules),
        _ => Err(it.wrong(r#"`preload` needs an interpreter; remove it, or language = "none""#)),
    })?;
    recipe.cpus = table.read("cpus", |it| {
        let count = it.text()?.parse().ok();
        let count = count.filter(|it| (1..=VCPUS).contains(it));
        count.ok_or_else(|| it.expected(&format!("a whole number from 1 to {VCPUS}")))
    })?;
    recipe.memory_bytes = table.read("memory", |it| it.parsed(parse_size))?;
    recipe.disk_bytes = table.read("disk", |it| it.parsed(parse_size))?;
    table.one_of(&["kernel", "kernel_config"])?;
    recipe.kernel = table.read("kernel", |it| named.file(it, &recipe.context))?;
    recipe.kernel_config = table.read("kernel_config", |it| named.file(it, &recipe.context))?;
    recipe.kernel_args = table.read("kernel_args", |it| it.scalar().map(String::from))?;
    recipe.start = start(&table)?;
    Ok(named)
}

fn packages(field: Field<'_>) -> Result<Vec<String>> {
    field
        .items()
        .into_iter()
        .map(|item| item.parsed(debian_name))
        .collect()
}

/// A suite, or a package with any version or architecture. No program can take it for an option.
fn debian_name(name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "+-.:=~".contains(c);
    if name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed) {
        return Ok(name.into());
    }
    Err(format!(
        "{} is not a name in Debian; put one name in each string",
        quoted(name)
    ))
}

fn start(table: &Table<'_>) -> Result<Option<Start>> {
    let Some(argv) = table.read("start", Field::command)? else {
        return match table.get("ready").or(table.get("ready_timeout")) {
            Some(field) => {
                Err(field.wrong(r#"there is nothing to wait for; add start = "COMMAND""#))
            }
            None => Ok(None),
        };
    };
    let mut start = Start::new(argv);
    start.ready = table.read("ready", |it| match it.text() {
        Ok(number) if number.parse::<i64>().is_ok() => {
            let port = number.parse().map(NonZeroU16::get);
            port.map(Ready::Port)
                .map_err(|_| it.expected("a port from 1 to 65535, or a command"))
        }
        _ => it.command().map(Ready::Command),
    })?;
    start.timeout = table
        .read("ready_timeout", |it| it.parsed(parse_duration))?
        .unwrap_or(start.timeout);
    Ok(Some(start))
}

fn instructions(table: &Table<'_>) -> Result<Vec<Instruction>> {
    let mut all = Vec::new();
    let mut push = |field: Field<'_>, verb: &str, rest: &str, kind| {
        all.push(Instruction::new(field.place(), verb, rest, kind));
        check_count(all.len()).map_err(|why| field.wrong(why))
    };
    for (field, value) in table.read("env", variables)?.unwrap_or_default() {
        push(
            field,
            "ENV",
            field.key,
            Kind::Env(vec![(Word::literal(field.key), value)]),
        )?;
    }
    if let Some(field) = table.get("user") {
        push(
            field,
            "USER",
            field.text()?,
            Kind::User(Word::literal(field.text()?)),
        )?;
    }
    if let Some(field) = table.get("workdir") {
        // As root, because it may be one of the steps that creates the user.
        let kind = Kind::Workdir {
            path: Word::literal(field.text()?),
            as_root: true,
        };
        push(field, "WORKDIR", field.text()?, kind)?;
    }
    for item in table.get("steps").map(Field::items).unwrap_or_default() {
        let step = item.table(r#"[[steps]], with run = "COMMAND" on the next line"#)?;
        let (field, keys) = match (step.get("run"), step.get("copy")) {
            (Some(field), None) => (field, RUN_KEYS),
            (None, Some(field)) => (field, COPY_KEYS),
            (Some(_), Some(field)) => {
                return Err(
                    field.wrong("a step either runs or copies; give each its own [[steps]]")
                );
            }
            (None, None) => {
                check_step(&step, &[RUN_KEYS, COPY_KEYS].concat())?;
                return Err(
                    item.wrong(r#"the step does nothing; add run = "COMMAND" or copy = "PATH""#)
                );
            }
        };
        check_step(&step, &keys)?;
        let words = field.items().into_iter().map(Field::scalar);
        let shown = words
            .chain(step.get("to").map(Field::text))
            .collect::<Result<Vec<_>>>();
        let kind = if field.key == "run" {
            run(field, &step)?
        } else {
            copy(field, &step)?
        };
        push(field, &field.key.to_uppercase(), &shown?.join(" "), kind)?;
    }
    Ok(all)
}

fn check_step(step: &Table<'_>, known: &[&str]) -> Result<()> {
    match step.first_unknown(known) {
        // TOML puts every key below a header into that header's table.
        Some(field) if KEYS.contains(&field.key) => Err(field.wrong(format!(
            "this step does not take `{}`; move it above the first [[steps]], or use one of {}",
            field.key,
            known.join(", ")
        ))),
        Some(field) => Err(field.unknown(known)),
        None => Ok(()),
    }
}

fn variables(env: Field<'_>) -> Result<Vec<(Field<'_>, Word)>> {
    let fields = env.table(r#"env = { NAME = "value" }"#)?.0.into_iter();
    let value = |field: Field<'_>| {
        // Below an `[env]` header, a setting would become a variable without a word said.
        if KEYS.contains(&field.key) && env.is_header() {
            return Err(field.wrong(format!(
                "`{0}` would be a variable here; move it above the header, or write env = {{ {0} = … }}",
                field.key
            )));
        }
        Word::parse(field.scalar()?, Syntax::Toml).map_err(|why| field.wrong(why))
    };
    fields.map(|field| Ok((field, value(field)?))).collect()
}

fn run(command: Field<'_>, step: &Table<'_>) -> Result<Kind> {
    let env = step.read("env", variables)?.unwrap_or_default();
    Ok(Kind::Run(Run {
        user: Some(step.read("user", Field::text)?.unwrap_or_default().into()),
        workdir: step.read("workdir", Field::text)?.map(String::from),
        env: env
            .into_iter()
            .map(|(field, value)| (field.key.into(), value))
            .collect(),
        command: Command::Exec(command.command()?),
    }))
}

fn copy(sources: Field<'_>, step: &Table<'_>) -> Result<Kind> {
    let word = |key| {
        Ok(Word::literal(
            step.read(key, Field::text)?.unwrap_or_default(),
        ))
    };
    // 755 and 0o755 both mean what chmod means by 755.
    let mode = step.read("mode", |it| {
        it.parsed(|text| {
            let text = text.strip_prefix("0o").unwrap_or(text);
            Mode::parse(text).map(|_| Word::literal(text))
        })
    })?;
    let paths = sources.texts()?;
    if paths.is_empty() {
        return Err(sources.expected("a path, or a list with one in it"));
    }
    Ok(Kind::Copy(Transfer {
        sources: paths.iter().map(|path| Word::literal(path)).collect(),
        to: word("to")?,
        owner: word("owner")?,
        mode: mode.unwrap_or_default(),
        ..Transfer::default()
    }))
}
