//! What a detailed job says beyond a file's status: names, a link's end, attributes, and usage.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use keiki_protocol::{Attribute, Entry, FileJob, Usage};
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr, statvfs};

/// Of a file's attributes together, so that an entry stays small.
const MAX_ATTRIBUTE_BYTES: usize = 4096;

pub(super) fn add(entry: &mut Entry, path: &Path) {
    static TABLES: LazyLock<[String; 2]> = LazyLock::new(|| {
        ["/etc/passwd", "/etc/group"].map(|it| fs::read_to_string(it).unwrap_or_default())
    });
    let [users, groups] = &*TABLES;
    (entry.owner, entry.group) = (name_in(users, entry.uid), name_in(groups, entry.gid));
    if !entry.target.is_empty()
        && let (Ok(end), Ok(status)) = (path.canonicalize(), path.metadata())
    {
        (entry.resolved, entry.resolved_mode) = (end.into_os_string().into_vec(), status.mode());
    }
    let mut room = MAX_ATTRIBUTE_BYTES;
    for name in attribute_names(path, "user.") {
        let mut value = vec![0; room.saturating_sub(name.len()).max(1)];
        if let Ok(length) = getxattr(path, &name, &mut value)
            && let Some(left) = room.checked_sub(name.len() + length)
        {
            value.truncate(length);
            room = left;
            entry.attributes.push(Attribute { name, value });
        }
    }
}

/// Makes the job's attributes the only ones of the `file` at `path` that have its prefix.
pub(super) fn replace_attributes(file: &fs::File, path: &Path, job: &FileJob) -> io::Result<()> {
    if job.attribute_prefix.is_empty() {
        return Ok(());
    }
    // Watchers are told of a change of attributes whether or not there were any.
    let _ = std::os::unix::fs::fchown(file, None, Some(file.metadata()?.gid()));
    attribute_names(path, &job.attribute_prefix)
        .iter()
        .try_for_each(|name| fremovexattr(file, name))?;
    Ok((job.attributes.iter())
        .try_for_each(|it| fsetxattr(file, &it.name, &it.value, XattrFlags::empty()))?)
}

pub(super) fn usage(path: &Path) -> io::Result<Usage> {
    let (memory, times, disk) = (
        fs::read_to_string("/proc/meminfo")?,
        fs::read_to_string("/proc/stat")?,
        statvfs(path)?,
    );
    let numbers = |text: &str, name: &str| {
        let line = text
            .lines()
            .find_map(|it| it.strip_prefix(name))
            .unwrap_or_default();
        Vec::<u64>::from_iter(line.split_whitespace().flat_map(str::parse))
    };
    let bytes = |name| numbers(&memory, name).first().map_or(0, |kib| kib << 10);
    // The fourth and the fifth are idle time, and those after the eighth repeat the first two.
    let ticks = numbers(&times, "cpu ");
    let (all_ticks, idle): (u64, u64) = (
        ticks.iter().take(8).sum(),
        ticks.iter().skip(3).take(2).sum(),
    );
    Ok(Usage {
        memory_total: bytes("MemTotal:"),
        memory_used: bytes("MemTotal:").saturating_sub(bytes("MemAvailable:")),
        memory_cached: bytes("Cached:"),
        disk_total: disk.f_blocks * disk.f_frsize,
        disk_used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
        busy_ticks: all_ticks - idle,
        all_ticks,
    })
}

fn attribute_names(path: &Path, prefix: &str) -> Vec<String> {
    let mut list = [0; 4 * MAX_ATTRIBUTE_BYTES];
    let length = listxattr(path, &mut list[..]).unwrap_or(0);
    let names = list
        .split_at(length)
        .0
        .split(|it| *it == 0)
        .flat_map(str::from_utf8);
    names
        .filter(|it| it.starts_with(prefix))
        .map(Into::into)
        .collect()
}

/// Both tables have a name first and an id third.
fn name_in(table: &str, id: u32) -> String {
    let id = id.to_string();
    let row = table.lines().find(|it| it.split(':').nth(2) == Some(&id));
    row.and_then(|it| it.split(':').next())
        .map_or(id.clone(), Into::into)
}
