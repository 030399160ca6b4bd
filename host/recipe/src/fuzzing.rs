//! Each parser as a function of bytes, which needs no file on disk.

use std::io;
use std::path::Path;

use crate::copy::{Ignore, TarWriter, unpack};
use crate::limits::Budget;
use crate::plan::plan;
use crate::{
    Action, Base, Place, ReadOptions, Recipe, Result, Settings, dockerfile, text, toml_file,
};

const NAME: &str = "input";

fn options() -> ReadOptions {
    let build_args = vec![("A".into(), "given".into())];
    ReadOptions {
        stock: &["python"],
        context: None,
        build_args,
    }
}

/// Plans as if no source matched, and writes what heredocs make.
fn check_plan(recipe: &Recipe) -> Result<()> {
    for step in plan(&recipe.instructions, Settings::default(), &mut |_, _| {
        Ok(Vec::new())
    })?
    .steps
    {
        if let Action::Copy(copy) = step.action {
            copy.write_tar(false, &mut io::sink())?;
        }
    }
    Ok(())
}

/// Reads and plans a Dockerfile.
pub fn check_dockerfile(bytes: &[u8]) -> Result<()> {
    let (file, mut recipe) = (Path::new(NAME), Recipe::new(Base::Scratch));
    dockerfile::parse(file, &text::decode(file, bytes)?, &options(), &mut recipe)?;
    check_plan(&recipe)
}

/// Reads and plans a TOML recipe.
pub fn check_toml(bytes: &[u8]) -> Result<()> {
    let (file, mut recipe) = (Path::new(NAME), Recipe::new(Base::Scratch));
    toml_file::parse(file, &text::decode(file, bytes)?, &options(), &mut recipe)?;
    check_plan(&recipe)
}

/// Reads a `.dockerignore`, and judges its first lines as paths.
pub fn check_dockerignore(bytes: &[u8]) -> Result<()> {
    let file = Path::new(NAME);
    let text = text::decode(file, bytes)?;
    let (ignore, budget) = (Ignore::parse(file, &text)?, Budget::matching());
    for line in text.lines().take(16) {
        ignore
            .judge(Path::new(line), &budget)
            .map_err(|why| Place::line(file, 1).blame(why))?;
    }
    Ok(())
}

/// Passes on an archive as `ADD` does, until 1 MiB has come out.
pub fn check_archive(bytes: &[u8]) -> Result<()> {
    let (file, mut room) = (Path::new(NAME), vec![0; 1 << 20]);
    unpack(
        bytes,
        file,
        Path::new("/to"),
        &mut TarWriter::new(&mut room.as_mut_slice()),
    )
    .map_err(|why| Place::line(file, 1).blame(why))
}
