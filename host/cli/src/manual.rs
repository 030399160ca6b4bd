//! Manual pages and shell completions, made from the programs' own options.

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::Cli;

pub(crate) fn completions(shell: Shell) -> Result<u8> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "keiki", &mut script);
    io::stdout().write_all(&script)?;
    Ok(0)
}

pub(crate) fn pages(directory: &Path) -> Result<u8> {
    let [monitor, jailer] = keiki_firecracker::command_lines();
    for program in [Cli::command(), monitor, jailer] {
        clap_mangen::generate_to(program, directory)
            .with_context(|| format!("cannot write to {directory:?}"))?;
    }
    Ok(0)
}

#[cfg(test)]
#[path = "../../../tests/pages.rs"]
#[expect(dead_code, reason = "the tests on real guests use the rest")]
mod pages;

/// `tests/manual.rs` runs those that need nothing else.
#[test]
fn every_command_in_the_manual_is_one_that_keiki_takes() {
    use clap::Parser;

    let mut count = 0;
    for block in pages::blocks() {
        for line in block.script.replace("\\\n", "").replace("$id", "5").lines() {
            let words = shlex::split(line).unwrap().into_iter();
            let words = words.skip_while(|it| it != "keiki" && !it.ends_with("$(keiki"));
            let words = Vec::from_iter(words.take_while(|it| !it.starts_with(['|', '<', '>'])));
            if words.len() > 1 && !line.starts_with("helm ") {
                let parsed = Cli::try_parse_from(words.iter().map(|it| it.trim_end_matches(')')));
                parsed.unwrap_or_else(|error| panic!("{}: {line}\n{error}", block.page));
                count += 1;
            }
        }
    }
    assert!(count > 50, "{count}");
}

/// A command's options are added late, and the doc comment of a struct of them would replace its own.
#[test]
fn each_command_keeps_its_description() {
    let abouts = |program: &clap::Command| {
        let commands = program
            .get_subcommands()
            .filter(|it| it.get_name() != "help");
        Vec::from_iter(commands.map(|it| it.get_about().map(ToString::to_string)))
    };
    let mut built = Cli::command();
    built.build();
    assert_eq!(abouts(&built), abouts(&Cli::command()));
}
