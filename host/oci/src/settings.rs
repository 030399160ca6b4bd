//! All that the environment decides, gathered so that a caller can decide it instead.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

/// How to reach registries. The default reads nothing of the user's and trusts no certificate.
// Not `Debug`: a proxy's address can hold a password.
#[derive(Clone)]
pub struct Settings {
    /// The directory with Docker's `config.json`: `DOCKER_CONFIG`, or `~/.docker`.
    pub docker_config: Option<PathBuf>,
    /// Where credential helpers are looked for: `PATH`.
    pub helper_path: OsString,
    /// Whether to trust the system's authorities, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`.
    pub system_roots: bool,
    /// Directories with more authorities, as `HOST[:PORT]/*.crt`.
    pub certs_dirs: Vec<PathBuf>,
    /// `KEIKI_INSECURE_REGISTRIES`: hosts that may use plain HTTP or any certificate. Each is
    /// `HOST`, `HOST:PORT` or `ADDRESS/BITS`, with commas between them.
    pub insecure_registries: String,
    /// `HTTPS_PROXY`, or `ALL_PROXY`.
    pub https_proxy: Option<String>,
    /// `HTTP_PROXY`, or `ALL_PROXY`.
    pub http_proxy: Option<String>,
    /// `NO_PROXY`: a list like `insecure_registries`, where a host covers its subdomains.
    pub no_proxy: String,
    /// Where a gzipped archive is unpacked: `TMPDIR`, or `/var/tmp`, since `/tmp` is often RAM.
    pub scratch: PathBuf,
    /// How long a server or a credential helper may be silent.
    pub stall: Duration,
    /// The pause before the first retry. Each later one is twice as long.
    pub backoff: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            docker_config: None,
            helper_path: "/usr/bin:/bin".into(),
            system_roots: false,
            certs_dirs: Vec::new(),
            insecure_registries: String::new(),
            https_proxy: None,
            http_proxy: None,
            no_proxy: String::new(),
            scratch: "/var/tmp".into(),
            stall: Duration::from_secs(60),
            backoff: Duration::from_millis(500),
        }
    }
}

impl Settings {
    /// The settings of this process's environment.
    pub fn from_env() -> Self {
        Self::from_variables(|name| env::var_os(name))
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        let get = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| {
            let value = get(name).or_else(|| get(&name.to_ascii_lowercase()))?;
            Some(value.to_string_lossy().into_owned())
        };
        let in_home = |name| Some(PathBuf::from(get("HOME")?).join(name));
        let docker_config = get("DOCKER_CONFIG").map(PathBuf::from);
        let docker_config = docker_config.or_else(|| in_home(".docker"));
        // Where the daemon looks, where it does when rootless, and where Docker Desktop does.
        let certs_dirs = [
            Some("/etc/docker".into()),
            in_home(".config/docker"),
            docker_config.clone(),
        ];
        let certs_dirs = certs_dirs.iter().flatten().map(|dir| dir.join("certs.d"));
        let default = Self::default();
        Self {
            docker_config,
            helper_path: get("PATH").unwrap_or(default.helper_path),
            system_roots: true,
            certs_dirs: certs_dirs.collect(),
            insecure_registries: text("KEIKI_INSECURE_REGISTRIES").unwrap_or_default(),
            https_proxy: text("HTTPS_PROXY").or_else(|| text("ALL_PROXY")),
            http_proxy: text("HTTP_PROXY").or_else(|| text("ALL_PROXY")),
            no_proxy: text("NO_PROXY").unwrap_or_default(),
            scratch: get("TMPDIR").map_or(default.scratch, PathBuf::from),
            ..default
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variables: &[(&str, &str)]) -> Settings {
        Settings::from_variables(|name| {
            let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
            Some(value.into())
        })
    }

    #[test]
    fn the_particular_variable_wins_unless_it_is_empty() {
        let settings = with(&[
            ("HOME", "/home/me"),
            ("DOCKER_CONFIG", ""),
            ("https_proxy", "one"),
            ("ALL_PROXY", "two"),
        ]);
        assert_eq!(settings.docker_config, Some("/home/me/.docker".into()));
        assert_eq!(settings.https_proxy.as_deref(), Some("one"));
        assert_eq!(settings.http_proxy.as_deref(), Some("two"));
        let settings = with(&[("HOME", "/home/me"), ("DOCKER_CONFIG", "/ci")]);
        assert_eq!(settings.docker_config, Some("/ci".into()));
    }
}
