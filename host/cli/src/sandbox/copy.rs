//! `keiki sandbox cp`.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use keiki_client::Client;

use super::running;

const FOR_DIRECTORIES: &str = "is a directory; pipe tar through `keiki sandbox exec` to copy one";

pub(super) fn copy(client: &Client, from: &str, to: &str) -> Result<()> {
    let name = |path| {
        Path::new(path)
            .file_name()
            .and_then(|it| it.to_str())
            .context("the source has no name")
    };
    match (in_sandbox(from), in_sandbox(to)) {
        (Some((id, path)), None) => {
            let (sandbox, mut target) = (running(client, id)?, PathBuf::from(to));
            ensure!(!sandbox.is_directory(path), "{path:?} {FOR_DIRECTORIES}");
            if target.is_dir() {
                target.push(name(path)?);
            }
            deliver(sandbox.read(path)?, Some(&*target).filter(|_| to != "-"))
        }
        (None, Some((id, path))) => {
            ensure!(
                from == "-" || !Path::new(from).is_dir(),
                "{from:?} {FOR_DIRECTORIES}"
            );
            let mut source: Box<dyn Read> = match from {
                "-" => Box::new(io::stdin()),
                _ => Box::new(File::open(from).with_context(|| format!("cannot read {from:?}"))?),
            };
            let (sandbox, path) = (
                running(client, id)?,
                if path.is_empty() { "." } else { path },
            );
            match path.ends_with('/') || sandbox.is_directory(path) {
                true if from == "-" => bail!("{path:?} is a directory; name the file"),
                true => Ok(sandbox.write(&format!("{path}/{}", name(from)?), &mut source)?),
                false => Ok(sandbox.write(path, &mut source)?),
            }
        }
        _ => {
            bail!("exactly one side must be ID:PATH; write a local name that has a colon as ./NAME")
        }
    }
}

fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    text.split_once(':')
        .filter(|(id, _)| !id.is_empty() && !id.contains(['/', '.']))
}

/// To a file, which a failure leaves as it was, or else to standard output.
pub(super) fn deliver(mut bytes: impl Read, target: Option<&Path>) -> Result<()> {
    let Some(target) = target else {
        io::copy(&mut bytes, &mut io::stdout())?;
        return Ok(io::stdout().flush()?);
    };
    let mut write = || {
        let (real, earlier) = (
            target.canonicalize().unwrap_or(target.into()),
            fs::metadata(target).ok(),
        );
        if earlier.as_ref().is_some_and(|it| !it.is_file()) {
            return io::copy(&mut bytes, &mut File::create(target)?).map(drop);
        }
        let mode = earlier.map_or(Permissions::from_mode(0o666), |it| it.permissions());
        let directory = Path::new(".").join(real.parent().unwrap_or(&real));
        let mut draft = tempfile::Builder::new()
            .permissions(mode)
            .tempfile_in(directory)?;
        io::copy(&mut bytes, &mut draft)?;
        Ok(draft.into_temp_path().persist(real)?)
    };
    write().with_context(|| format!("cannot copy to {target:?}"))
}
