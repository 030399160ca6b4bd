//! The options that keiki asks for, and the ones that it cannot do without.

use std::collections::{BTreeMap, HashMap};

use crate::Error;

/// What is added to `tinyconfig`.
pub(crate) const FRAGMENTS: [&str; 4] = [
    include_str!("../fragments/machine.config"),
    include_str!("../fragments/filesystems.config"),
    include_str!("../fragments/software.config"),
    include_str!("../fragments/speed.config"),
];

/// A fragment that users lay over these, so that podman or Docker runs in a sandbox.
#[cfg(test)]
const CONTAINERS: &str = include_str!("../fragments/containers.config");

/// A distribution's whole configuration is a quarter of this.
pub(crate) const MAX_FRAGMENT_BYTES: usize = 1 << 20;
const MAX_QUOTED_CHARACTERS: usize = 80;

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

/// The last setting of each option in a user's `fragment`, in the order of their names.
pub(crate) fn settings_of(fragment: &str) -> Result<String, Error> {
    if fragment.len() > MAX_FRAGMENT_BYTES {
        return Err(Error::FragmentTooLarge);
    }
    let is_sound = |(name, value): &(&str, &str)| {
        let is_word = name
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'_');
        is_word && !value.is_empty() && !value.contains(char::is_control)
    };
    let mut chosen = BTreeMap::new();
    let lines = fragment.trim_start_matches('\u{feff}').lines();
    for (line, text) in (1..).zip(lines.map(str::trim)) {
        match settings(text).find(is_sound) {
            Some((name, value)) => _ = chosen.insert(name, value),
            None if text.is_empty() || text.starts_with('#') => {}
            None => {
                let text = text.chars().take(MAX_QUOTED_CHARACTERS).collect();
                return Err(Error::NotASetting { line, text });
            }
        }
    }
    let lines = chosen.into_iter().map(|(name, value)| match value {
        OFF => format!("# {name} is not set\n"),
        _ => format!("{name}={value}\n"),
    });
    Ok(lines.collect())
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
        let all = FRAGMENTS.concat() + CONTAINERS;
        assert_eq!(Config::parse(&all).0.len(), settings(&all).count());
    }

    #[test]
    fn the_fragments_ask_for_every_required_option() {
        let all = FRAGMENTS.concat();
        assert_eq!(Config::parse(&all).missing(), [""; 0]);
    }

    #[test]
    fn a_mistyped_line_cannot_pass_for_a_comment() {
        for line in (FRAGMENTS.concat() + CONTAINERS).lines() {
            let is_prose = line.is_empty() || line.starts_with("# ") && !line.contains("CONFIG_");
            assert!(is_prose || settings(line).count() == 1, "{line}");
        }
    }

    #[test]
    fn only_the_settings_of_a_fragment_count() {
        let fragment = "\u{feff}CONFIG_B=y\r\n\n#why\n  CONFIG_A=\"x y\" \nCONFIG_B=n";
        let expected = "CONFIG_A=\"x y\"\n# CONFIG_B is not set\n";
        assert_eq!(settings_of(fragment).unwrap(), expected);
    }

    #[test]
    fn a_line_that_is_no_setting_is_named() {
        for line in [
            "VETH=y",
            "CONFIG_VETH",
            "CONFIG_VETH = y",
            "CONFIG_VETH=",
            "CONFIG_A=\x1b",
        ] {
            let error = settings_of(&format!("# why\n{line}")).unwrap_err();
            let start = format!("line 2 of the kernel's fragment, {line:?},");
            assert!(error.to_string().starts_with(&start), "{error}");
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
