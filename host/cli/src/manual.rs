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
