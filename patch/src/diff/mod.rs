//! The changes as a patch in git's format: which sections it has, and their headers.

mod binary;
mod edits;
mod renames;
mod text;

use std::io::{BufWriter, Write};

use self::renames::Renames;
use crate::blob::{Blob, ObjectFormat, Reader};
use crate::limits::{PATCH_BYTES, PATCH_INPUT_BYTES};
use crate::selection::{Entry, SizeLimits, select};
use crate::{Error, Kind, Options, Side, Summary, Trees, quote};

/// Writes a patch with which `git apply` turns the Before tree into the After tree, less what the
/// summary lists as left out. No change gives no bytes.
///
/// After an error, discard whatever was written.
pub fn write_patch(
    trees: &mut dyn Trees,
    options: &Options,
    output: &mut dyn Write,
) -> Result<Summary, Error> {
    let format = ObjectFormat::of(trees);
    let mut reader = Reader { trees, format };
    let limits = SizeLimits {
        file: PATCH_BYTES,
        total: PATCH_INPUT_BYTES,
    };
    let (entries, summary) = select(&mut reader, options, &limits)?;
    let renames = Renames::find(&entries);
    let mut output = Output {
        writer: BufWriter::new(output),
        room: PATCH_BYTES,
        path: b"",
    };
    for Entry {
        path,
        before,
        after,
    } in &entries
    {
        output.path = path;
        if let Some(source) = renames.source_of(path) {
            output.put(rename_header(source, path))?;
        } else if let (Some(old), Some(new)) = (before, after)
            && (old.kind == Kind::Link) != (new.kind == Kind::Link)
        {
            // Git has no section that changes a file's type.
            section(&mut reader, &mut output, Some(old), None)?;
            section(&mut reader, &mut output, None, Some(new))?;
        } else if !renames.is_source(path) {
            section(&mut reader, &mut output, before.as_ref(), after.as_ref())?;
        }
    }
    output.writer.flush().map_err(Error::Output)?;
    Ok(summary)
}

/// The patch so far, which stays smaller than git's limit.
struct Output<'a> {
    writer: BufWriter<&'a mut dyn Write>,
    room: u64,
    /// The file that is being written.
    path: &'a [u8],
}

impl Output<'_> {
    fn put(&mut self, bytes: impl AsRef<[u8]>) -> Result<(), Error> {
        let bytes = bytes.as_ref();
        self.room = self.room.saturating_sub(bytes.len() as u64);
        if self.room == 0 {
            return Err(Error::PatchTooLarge {
                path: self.path.to_vec(),
            });
        }
        self.writer.write_all(bytes).map_err(Error::Output)
    }
}

fn section(
    reader: &mut Reader,
    output: &mut Output,
    before: Option<&Blob>,
    after: Option<&Blob>,
) -> Result<(), Error> {
    let path = output.path;
    output.put(header(path, before, after))?;
    let blobs = || before.iter().chain(&after);
    if same_content(before, after) || blobs().all(|blob| blob.size == 0) {
        return Ok(());
    }
    if !blobs().all(|blob| blob.text) {
        output.put("GIT binary patch\n")?;
        binary::literal(reader, output, Side::After, after)?;
        return binary::literal(reader, output, Side::Before, before);
    }
    let mut version = |marker, prefix, side, blob: Option<&Blob>| {
        let Some(blob) = blob else {
            return output
                .put(format!("{marker} /dev/null\n"))
                .map(|()| Vec::new());
        };
        // The tab shows where a name with spaces ends.
        let tab = if path.contains(&b' ') { "\t" } else { "" };
        output.put(format!("{marker} {}{tab}\n", label(prefix, path)))?;
        reader.load(side, path, blob)
    };
    let old = version("---", "a/", Side::Before, before)?;
    let new = version("+++", "b/", Side::After, after)?;
    text::hunks(output, &old, &new)
}

fn header(path: &[u8], before: Option<&Blob>, after: Option<&Blob>) -> String {
    let (mode_lines, common_mode) = match (before.map(mode), after.map(mode)) {
        (Some(old), Some(new)) if old == new => (String::new(), format!(" {old}")),
        (Some(old), Some(new)) => (format!("old mode {old}\nnew mode {new}\n"), String::new()),
        (Some(old), None) => (format!("deleted file mode {old}\n"), String::new()),
        (None, Some(new)) => (format!("new file mode {new}\n"), String::new()),
        (None, None) => Default::default(),
    };
    let mut header = first_line(path, path) + &mode_lines;
    if !same_content(before, after) {
        let absent = "00".repeat(before.or(after).map_or(0, |blob| blob.id.len()));
        let [old, new] = [before, after].map(|blob| blob.map_or_else(|| absent.clone(), hex_id));
        header += &format!("index {old}..{new}{common_mode}\n");
    }
    header
}

fn rename_header(from: &[u8], to: &[u8]) -> String {
    let first = first_line(from, to);
    let (from, to) = (quote(from), quote(to));
    format!("{first}similarity index 100%\nrename from {from}\nrename to {to}\n")
}

fn first_line(from: &[u8], to: &[u8]) -> String {
    format!("diff --git {} {}\n", label("a/", from), label("b/", to))
}

fn label(prefix: &str, path: &[u8]) -> String {
    let label = quote(&[prefix.as_bytes(), path].concat());
    // Git 2.39 takes that space for the end of a bare name, and refuses the patch.
    if label.contains(" /") && !label.starts_with('"') {
        return format!("\"{label}\"");
    }
    label
}

fn same_content(before: Option<&Blob>, after: Option<&Blob>) -> bool {
    before.map(|blob| &blob.id) == after.map(|blob| &blob.id)
}

fn hex_id(blob: &Blob) -> String {
    hex::encode(&blob.id)
}

fn mode(blob: &Blob) -> &'static str {
    match blob.kind {
        Kind::File => "100644",
        Kind::Executable => "100755",
        Kind::Link => "120000",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_stops_short_of_the_size_that_git_refuses() {
        let mut sink = std::io::sink();
        let mut output = Output {
            writer: BufWriter::new(&mut sink),
            room: 4,
            path: b"last",
        };
        output.put("abc").unwrap();
        assert!(matches!(output.put("d"), Err(Error::PatchTooLarge { path }) if path == b"last"));
    }
}
