//! The options that keiki asks for, and the ones that it cannot do without.

use std::collections::HashMap;

/// What is added to `tinyconfig`.
pub(crate) const FRAGMENTS: [&str; 4] = [
    include_str!("../fragments/machine.config"),
    include_str!("../fragments/filesystems.config"),
    include_str!("../fragments/software.config"),
    include_str!("../fragments/speed.config"),
];

/// The options that any kernel must have built in to run a sandbox, which loads no modules.
pub const REQUIRED: &[&str] = &[
    // The machine.
    "CONFIG_64BIT",
    "CONFIG_X86_MPPARSE",
    "CONFIG_KVM_GUEST",
    "CONFIG_SERIAL_8250_CONSOLE",
    "CONFIG_VIRTIO_MMIO",
    "CONFIG_VIRTIO_MMIO_CMDLINE_DEVICES",
    "CONFIG_VIRTIO_VSOCKETS",
    // The root and the workspace.
    "CONFIG_VIRTIO_PMEM",
    "CONFIG_BLK_DEV_PMEM",
    "CONFIG_ND_CLAIM",
    "CONFIG_FS_DAX",
    "CONFIG_EROFS_FS",
    "CONFIG_OVERLAY_FS",
    "CONFIG_TMPFS",
    "CONFIG_TMPFS_XATTR",
    "CONFIG_VIRTIO_FS",
    // guest-init.
    "CONFIG_BLK_DEV_INITRD",
    "CONFIG_BINFMT_ELF",
    "CONFIG_DEVTMPFS",
    "CONFIG_PROC_FS",
    "CONFIG_SYSFS",
    "CONFIG_UNIX98_PTYS",
    "CONFIG_MULTIUSER",
    "CONFIG_FUTEX",
    "CONFIG_EPOLL",
    "CONFIG_SIGNALFD",
    "CONFIG_UNIX",
    "CONFIG_CGROUPS",
    "CONFIG_MEMCG",
    "CONFIG_CGROUP_PIDS",
];

/// The value of an option that is switched off, or that its dependencies hide.
const OFF: &str = "n";

/// The settings in a `.config` file.
pub(crate) struct Config<'a>(HashMap<&'a str, &'a str>);

impl<'a> Config<'a> {
    pub(crate) fn parse(text: &'a str) -> Self {
        Self(settings(text).collect())
    }

    /// The options in [`REQUIRED`] that are absent or are only modules.
    pub(crate) fn missing(&self) -> Vec<String> {
        let missing = REQUIRED.iter().filter(|name| self.value(name) != "y");
        missing.map(|&name| name.to_owned()).collect()
    }

    /// Describes each setting in `wanted` that has another value here.
    pub(crate) fn departures_from(&self, wanted: &str) -> Vec<String> {
        settings(wanted)
            .filter(|&(name, value)| self.value(name) != value)
            .map(|(name, value)| format!("{name}={value} (it is {})", self.value(name)))
            .collect()
    }

    fn value(&self, name: &str) -> &str {
        self.0.get(name).unwrap_or(&OFF)
    }
}

/// Reads the lines `CONFIG_X=value` and `# CONFIG_X is not set`.
fn settings(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines()
        .filter_map(|line| match line.strip_prefix("# ") {
            Some(comment) => Some((comment.strip_suffix(" is not set")?, OFF)),
            None => line.split_once('='),
        })
        .filter(|(name, _)| name.starts_with("CONFIG_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fragments_set_no_option_twice() {
        let all = FRAGMENTS.concat();
        assert_eq!(Config::parse(&all).0.len(), settings(&all).count());
    }

    #[test]
    fn the_fragments_ask_for_every_required_option() {
        let all = FRAGMENTS.concat();
        assert_eq!(Config::parse(&all).missing(), [""; 0]);
    }

    #[test]
    fn a_mistyped_line_cannot_pass_for_a_comment() {
        for line in FRAGMENTS.concat().lines() {
            let is_prose = line.is_empty() || line.starts_with("# ") && !line.contains("CONFIG_");
            assert!(is_prose || settings(line).count() == 1, "{line}");
        }
    }

    #[test]
    fn a_hidden_option_counts_as_off() {
        let config = Config::parse("CONFIG_A=y\nCONFIG_B=m\nCONFIG_HZ=250\n");
        let wanted = "# CONFIG_A is not set\nCONFIG_B=y\nCONFIG_HZ=250\n\
                      CONFIG_C=y\n# CONFIG_D is not set\n";
        assert_eq!(
            config.departures_from(wanted),
            [
                "CONFIG_A=n (it is y)",
                "CONFIG_B=y (it is m)",
                "CONFIG_C=y (it is n)"
            ]
        );
    }
}
