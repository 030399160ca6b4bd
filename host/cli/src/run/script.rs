//! `--file`: where a script is in the guest, and what it may import from its folder.
//!
//! One inside the workspace has all of that. Any other must not be shown its whole folder, which
//! may be a home. So it gets only the source files there that it names, and those that they name.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use keiki_sandbox::Language;

use super::source::Workspace;

const FOLDER_IN_GUEST: &str = "/tmp/keiki-script";
const MAX_FILES: usize = 1000;
const MAX_BYTES: u64 = 32 << 20;
const JAVASCRIPT: [&str; 3] = ["js", "mjs", "cjs"];
/// Files that are loaded without being named.
const IMPLIED: [&str; 3] = ["__init__.py", "index.js", "package.json"];

/// Files for the guest, by their paths there.
pub(super) type Neighbours = Vec<(PathBuf, Vec<u8>)>;

pub(super) fn language_of(file: &Path) -> Option<Language> {
    match file.extension()?.to_str()? {
        "py" => Some(Language::Python),
        other => JAVASCRIPT.contains(&other).then_some(Language::JavaScript),
    }
}

/// Returns the script's name in the guest, and the files that must be put there.
pub(super) fn place(
    file: &Path,
    source: &[u8],
    workspace: &Workspace,
) -> Result<(PathBuf, Neighbours)> {
    let name = PathBuf::from(file.file_name().unwrap_or_default());
    let Some(whole) = file
        .canonicalize()
        .ok()
        .filter(|it| it.is_file() && !file.starts_with("/dev/fd"))
    else {
        return Ok((name, Vec::new()));
    };
    let directory = workspace
        .directory
        .as_ref()
        .and_then(|it| it.canonicalize().ok());
    if let Some(within) = directory.and_then(|it| Some(whole.strip_prefix(it).ok()?.to_owned())) {
        return Ok((workspace.path.join(within), Vec::new()));
    }
    let mut neighbours = gather(&whole, source).with_context(|| {
        format!("cannot bring the modules beside {file:?} along; use --workspace")
    })?;
    if neighbours.is_empty() {
        return Ok((name, neighbours));
    }
    let name = Path::new(FOLDER_IN_GUEST).join(name);
    neighbours.push((name.clone(), source.into()));
    Ok((name, neighbours))
}

fn gather(script: &Path, source: &[u8]) -> Result<Neighbours> {
    let folder = script.parent().unwrap_or(script);
    let language = language_of(script).unwrap_or(Language::Python);
    let (mut named, mut waiting) = (BTreeSet::from_iter(words(source)), entries(folder));
    waiting.retain(|it| it != script);
    let (mut found, mut bytes) = (Neighbours::new(), 0);
    loop {
        let is_named = |path: &mut PathBuf| {
            let is_implied = IMPLIED.iter().any(|it| path.ends_with(it));
            is_implied
                || path
                    .file_stem()
                    .and_then(|it| it.to_str())
                    .is_some_and(|it| named.contains(it))
        };
        let batch = Vec::from_iter(waiting.extract_if(.., is_named));
        if batch.is_empty() {
            return Ok(found);
        }
        for path in batch {
            let status = path.symlink_metadata()?;
            let is_manifest = language == Language::JavaScript && path.ends_with("package.json");
            if status.is_dir() {
                waiting.extend(entries(&path));
            } else if status.is_file() && (is_manifest || language_of(&path) == Some(language)) {
                bytes += status.len();
                ensure!(
                    found.len() < MAX_FILES && bytes <= MAX_BYTES,
                    "they are over {MAX_FILES} files or {} MiB",
                    MAX_BYTES >> 20
                );
                let text = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
                named.extend(words(&text));
                found.push((
                    Path::new(FOLDER_IN_GUEST).join(path.strip_prefix(folder)?),
                    text,
                ));
            }
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.map(|it| it.path()).collect()
}

/// The names on the lines that may import something, and on the continuations of those.
fn words(source: &[u8]) -> Vec<String> {
    let (text, mut is_open) = (String::from_utf8_lossy(source), false);
    let imports = text.lines().filter(|line| {
        let is_import = is_open
            || ["import", "require", "from"]
                .iter()
                .any(|it| line.contains(it));
        is_open = is_import
            && (line.ends_with('\\')
                || line.rfind('(') > line.rfind(')')
                || (is_open && !line.contains(')')));
        is_import
    });
    let is_outside = |it: char| !it.is_alphanumeric() && !"_-.".contains(it);
    let whole = imports.flat_map(|line| line.split(is_outside));
    // As in `a.b`, which is a package's module, and `a.test.js`, whose stem has a dot.
    let parts = whole.flat_map(|it| {
        it.split('.')
            .chain([it, it.rsplit_once('.').map_or(it, |it| it.0)])
    });
    parts.map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_gets_the_modules_that_it_imports_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [
            ("helper.py", "from pack import (\n    deep,\n)\nsecret = 1"),
            ("helper.txt", ""),
            ("pack/__init__.py", ""),
            ("pack/deep.py", "import main"),
            ("pack/unused.py", ""),
            ("secret.py", ""),
            ("main.py", ""),
        ] {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        std::os::unix::fs::symlink("secret.py", folder.path().join("link.py")).unwrap();
        let found = gather(&folder.path().join("main.py"), b"import helper, link").unwrap();
        let names = BTreeSet::from_iter(
            found
                .iter()
                .map(|it| it.0.strip_prefix(FOLDER_IN_GUEST).unwrap()),
        );
        assert_eq!(
            names,
            ["helper.py", "pack/__init__.py", "pack/deep.py"]
                .map(Path::new)
                .into()
        );
    }
}
