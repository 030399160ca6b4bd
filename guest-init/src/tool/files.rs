//! Reads, writes, describes, moves and removes files.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Metadata};
use std::io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{self, Path, PathBuf};

use keiki_protocol::{Entry, FileAction, FileJob, Message};
use rustix::fs::{Mode, OFlags};

use super::unpack::{self, Owner, make_directories};
use super::{copy, details, export, unbuffered, watch};

pub(super) fn main(job: &FileJob) -> io::Result<()> {
    let action = FileAction::try_from(job.action).or(Err(rustix::io::Errno::NOSYS))?;
    let (input, output) = (unbuffered(io::stdin())?, unbuffered(io::stdout())?);
    let path = absolute(&job.path)?;
    let stat = |path: &Path| describe(path, &path.symlink_metadata()?, job, &mut &output);
    let tell_of = |path: &Path| if job.detailed { stat(path) } else { Ok(()) };
    match action {
        FileAction::Stat => stat(&path),
        FileAction::Usage => {
            (&output).write_all(&details::usage(&path)?.encode_length_delimited_to_vec())
        }
        FileAction::Read => {
            let mut file = open(&path, OFlags::RDONLY)?;
            if job.offset > 0 {
                file.seek(SeekFrom::Start(job.offset))?;
            }
            copy(file, output)
        }
        FileAction::Write => {
            make_parents(&path)?;
            let file = open(&path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
            details::replace_attributes(&file, &path, job)?;
            copy(input, file).and_then(|()| tell_of(&path))
        }
        FileAction::List => {
            let mut output = BufWriter::new(output);
            list(&path, job.depth, job, &mut output).and_then(|()| output.flush())
        }
        FileAction::Move => {
            let to = absolute(&job.to)?;
            rename(&path, &to).and_then(|()| tell_of(&to))
        }
        FileAction::Remove => remove(&path),
        FileAction::MakeDirectory => {
            make_directories(&path, Owner::find(&job.owner)?).and_then(|()| tell_of(&path))
        }
        FileAction::Watch => watch::main(&path, job.depth, output),
        FileAction::Unpack => unpack::main(input, &path, Owner::find(&job.owner)?),
        FileAction::Export => {
            rustix::process::fchdir(input)?;
            export::main(Path::new("."), output)
        }
    }
}

fn absolute(path: &[u8]) -> io::Result<PathBuf> {
    match path {
        [] => Err(rustix::io::Errno::NOENT.into()),
        _ => path::absolute(OsStr::from_bytes(path)),
    }
}

/// Opening a FIFO that nobody else has open would wait for ever.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    let flags = flags | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666))?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

fn make_parents(path: &Path) -> io::Result<()> {
    (path.parent()).map_or(Ok(()), |parent| make_directories(parent, None))
}

fn describe(
    path: &Path,
    status: &Metadata,
    job: &FileJob,
    output: &mut dyn Write,
) -> io::Result<()> {
    let target = status
        .is_symlink()
        .then(|| fs::read_link(path).ok())
        .flatten();
    let mut entry = Entry {
        path: path.as_os_str().as_bytes().into(),
        mode: status.mode(),
        size: status.size(),
        uid: status.uid(),
        gid: status.gid(),
        modified_nanos: (status.mtime().saturating_mul(1_000_000_000))
            .saturating_add(status.mtime_nsec()),
        target: target.unwrap_or_default().into_os_string().into_vec(),
        ..Entry::default()
    };
    if job.detailed {
        details::add(&mut entry, path);
    }
    output.write_all(&entry.encode_length_delimited_to_vec())
}

/// In the order of their names.
pub(super) fn children(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let paths = fs::read_dir(directory)?.map(|entry| Ok(entry?.path()));
    let mut paths = paths.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// What vanishes meanwhile, and the insides of directories that may not be read, are passed over.
fn list(directory: &Path, depth: u32, job: &FileJob, output: &mut dyn Write) -> io::Result<()> {
    for path in children(directory)? {
        let Ok(status) = path.symlink_metadata() else {
            continue;
        };
        describe(&path, &status, job, output)?;
        if status.is_dir() && depth > 0 {
            let _ = list(&path, depth - 1, job, output);
        }
    }
    Ok(())
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata()?.is_dir() {
        true => fs::remove_dir_all(path),
        false => fs::remove_file(path),
    }
}

/// Between file systems the source goes only once the copy is whole and in place.
fn rename(from: &Path, to: &Path) -> io::Result<()> {
    from.symlink_metadata()?;
    make_parents(to)?;
    match fs::rename(from, to) {
        Err(error) if error.kind() == ErrorKind::CrossesDevices && !to.starts_with(from) => {}
        done => return done,
    }
    let draft = to.with_file_name(format!(".keiki-{}", std::process::id()));
    let copied = duplicate(from, &draft).and_then(|()| fs::rename(&draft, to));
    copied.inspect_err(|_| _ = remove(&draft))?;
    remove(from)
}

fn duplicate(from: &Path, to: &Path) -> io::Result<()> {
    let status = from.symlink_metadata()?;
    if status.is_symlink() {
        return symlink(fs::read_link(from)?, to);
    } else if status.is_dir() {
        fs::create_dir(to)?;
        for child in children(from)? {
            duplicate(&child, &to.join(child.file_name().unwrap_or_default()))?;
        }
    } else if status.is_file() {
        copy(File::open(from)?, File::create_new(to)?)?;
    } else {
        return Err(rustix::io::Errno::XDEV.into());
    }
    let copy = File::open(to)?;
    // Only root may, and the workspace has one owner anyway.
    let _ = std::os::unix::fs::fchown(&copy, Some(status.uid()), Some(status.gid()));
    copy.set_times(FileTimes::new().set_modified(status.modified()?))?;
    copy.set_permissions(status.permissions())
}
