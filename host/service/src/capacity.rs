//! Whether the host has memory left. A clone takes it only as it uses it, so no sum would tell.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::error::{Refusal, Reply};

/// No sandbox is started with less free.
const RESERVE_BYTES: u64 = 256 << 20;
const CGROUPS: &str = "/sys/fs/cgroup";

/// The cgroups around this process that had a limit when it started, as a container's has.
static LIMITED: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let text = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new(CGROUPS).join(
        text.lines()
            .find_map(|it| it.strip_prefix("0::/"))
            .unwrap_or_default(),
    );
    let around = own.ancestors().take_while(|it| it.starts_with(CGROUPS));
    around
        .filter(|it| in_cgroup(it).is_some())
        .map(Into::into)
        .collect()
});

/// The bytes that are free, and of how many, in whichever of the host and those cgroups has least.
pub(crate) fn memory() -> (u64, u64) {
    let text = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kib = |name| field(&text, name).map_or(u64::MAX, |it| it << 10);
    let host = (kib("MemAvailable:"), kib("MemTotal:"));
    LIMITED
        .iter()
        .filter_map(|it| in_cgroup(it))
        .fold(host, Ord::min)
}

pub(crate) fn is_room(free_bytes: u64) -> bool {
    free_bytes >= RESERVE_BYTES
}

pub(crate) fn check_room() -> Reply<()> {
    match is_room(memory().0) {
        true => Ok(()),
        false => Err(Refusal::busy("the host has no memory for another sandbox")),
    }
}

fn in_cgroup(path: &Path) -> Option<(u64, u64)> {
    let read = |name| fs::read_to_string(path.join(name)).ok();
    let limit = field(&read("memory.max")?, "")?;
    let (used, kinds) = (field(&read("memory.current")?, "")?, read("memory.stat")?);
    // The kernel can drop cached files.
    let cached = field(&kinds, "inactive_file ")? + field(&kinds, "active_file ")?;
    Some((limit.saturating_sub(used.saturating_sub(cached)), limit))
}

fn field(text: &str, name: &str) -> Option<u64> {
    let line = text.lines().find_map(|it| it.strip_prefix(name))?;
    line.split_whitespace().next()?.parse().ok()
}

#[test]
fn a_cgroups_room_is_its_limit_less_what_cannot_be_dropped() {
    let group = tempfile::tempdir().unwrap();
    let write = |name, text| fs::write(group.path().join(name), text).unwrap();
    write("memory.current", "700\n");
    write(
        "memory.stat",
        "anon 400\ninactive_file 100\nactive_file 200\n",
    );
    let rooms = ["max\n", "1000\n"].map(|limit| {
        write("memory.max", limit);
        in_cgroup(group.path())
    });
    assert_eq!(rooms, [None, Some((600, 1000))]);
}
