//! Names for the hosts that common tools need.

const PRESETS: [(&str, &[&str]); 5] = [
    ("pip", &["pypi.org:443", "files.pythonhosted.org:443"]),
    (
        "npm",
        &["registry.npmjs.org:443", "registry.yarnpkg.com:443"],
    ),
    (
        "cargo",
        &[
            "crates.io:443",
            "index.crates.io:443",
            "static.crates.io:443",
        ],
    ),
    (
        "apt",
        &[
            "deb.debian.org:80",
            "deb.debian.org:443",
            "security.debian.org:80",
            "security.debian.org:443",
            "archive.ubuntu.com:80",
            "archive.ubuntu.com:443",
            "*.archive.ubuntu.com:80",
            "security.ubuntu.com:80",
            "security.ubuntu.com:443",
        ],
    ),
    (
        "github",
        &[
            "github.com:443",
            "api.github.com:443",
            "codeload.github.com:443",
            "uploads.github.com:443",
            "*.githubusercontent.com:443",
        ],
    ),
];

/// The rules that `name` stands for, if it is a preset's.
pub(super) fn rules(name: &str) -> Option<&'static [&'static str]> {
    let preset = PRESETS.iter().find(|it| it.0.eq_ignore_ascii_case(name));
    preset.map(|it| it.1)
}
