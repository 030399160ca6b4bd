//! The blocks of shell commands in the README and the manual.

use std::fs;
use std::path::Path;

/// Comes before a block that needs more than one machine has, and goes on to say what.
const NOT_RUN: &str = "<!-- not run: ";
/// Comes before a block that has a test of its own, and goes on to say where.
const RUN_BY: &str = "<!-- run by: ";

pub(crate) struct Block {
    pub(crate) page: String,
    pub(crate) script: String,
    /// What a transcript shows the commands to print.
    pub(crate) output: Option<String>,
    pub(crate) can_run: bool,
}

/// Those of each page are in order.
pub(crate) fn blocks() -> Vec<Block> {
    let repository = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let pages = fs::read_dir(repository.join("docs")).unwrap();
    let pages = pages.map(|it| format!("docs/{}", it.unwrap().file_name().display()));
    let mut blocks = Vec::new();
    for page in pages.chain(["README.md".into()]) {
        let text = fs::read_to_string(repository.join(&page)).unwrap();
        let mut pieces = text.split("\n```");
        while let (Some(before), Some(inside)) = (pieces.next(), pieces.next()) {
            let (script, output) = match inside.split_once('\n').unwrap() {
                ("sh", script) => (script.into(), None),
                ("console", transcript) => {
                    let typed = transcript.lines().filter_map(|it| it.strip_prefix("$ "));
                    let shown = transcript.lines().filter(|it| !it.starts_with("$ "));
                    (
                        Vec::from_iter(typed).join("\n"),
                        Some(Vec::from_iter(shown).join("\n")),
                    )
                }
                _ => continue,
            };
            blocks.push(Block {
                page: page.clone(),
                script,
                output,
                can_run: !before
                    .lines()
                    .last()
                    .is_some_and(|it| it.starts_with(NOT_RUN) || it.starts_with(RUN_BY)),
            });
        }
    }
    blocks
}

/// The first block of `page` that has `words`.
pub(crate) fn block(page: &str, words: &str) -> Block {
    let mut blocks = blocks().into_iter();
    (blocks.find(|it| it.page == page && it.script.contains(words))).unwrap()
}
