//! Whose each key is: by the keys of a home, and by a directory that the operator hands over.
//!
//! That directory has the shape of a Kubernetes Secret: a file for each tenant, with a key on each
//! line.

use std::collections::HashMap;
use std::fs::{self};
use std::io::{self};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::{Refusal, Reply, with_causes};
use crate::keys::{check_tenant, hash};
use crate::lock;
use crate::{Error, Key, Keys, Result};

/// How long a key is believed without a look at its file.
const SECOND: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 1 << 20;
const MIN_KEY_DIGITS: usize = 32;
const HASH_DIGITS: usize = 64;

type ReadFile = fn(&Path) -> io::Result<Vec<u8>>;

pub(crate) struct Keyring {
    own: Option<(Keys, ReadFile)>,
    known: Mutex<HashMap<PathBuf, (Instant, String)>>,
    handed: Option<(PathBuf, Mutex<Handed>)>,
}

/// A directory as it was at one time.
struct Handed {
    read: Instant,
    /// By the keys' hashes.
    tenants: HashMap<String, String>,
    /// Each tenant's first key that is not given as a hash.
    firsts: HashMap<String, String>,
    faults: Vec<String>,
}

impl Keyring {
    /// A fault in `directory` is fatal now. Later it costs only the keys that it touches.
    pub(crate) fn open(own: Option<(Keys, ReadFile)>, directory: Option<&Path>) -> Result<Self> {
        let handed = directory.map(|it| (it.to_owned(), Handed::read(it)));
        if let Some(fault) = handed.as_ref().and_then(|it| it.1.faults.first()) {
            return Err(Error::Invalid(fault.clone()));
        }
        Ok(Self {
            own,
            known: Mutex::default(),
            handed: handed.map(|(path, it)| (path, it.into())),
        })
    }

    pub(crate) fn tenant_of(&self, secret: &str) -> Reply<String> {
        let found = self.look(|it| it.tenants.get(&hash(secret)));
        found.or_else(|| self.in_home(secret)).ok_or_else(|| {
            Refusal::unauthorized(match self.handed {
                Some(_) => "the API key is unknown",
                None => "the API key is unknown; `keiki key create` makes one",
            })
        })
    }

    pub(crate) fn key_of(&self, tenant: &str) -> Option<String> {
        self.look(|it| it.firsts.get(tenant))
    }

    fn look(&self, find: impl FnOnce(&Handed) -> Option<&String>) -> Option<String> {
        let (directory, handed) = self.handed.as_ref()?;
        let mut handed = lock(handed);
        if handed.read.elapsed() >= SECOND {
            let fresh = Handed::read(directory);
            for fault in fresh.faults.iter().filter(|it| !handed.faults.contains(it)) {
                tracing::error!(message = fault);
            }
            *handed = fresh;
        }
        find(&handed).cloned()
    }

    fn in_home(&self, secret: &str) -> Option<String> {
        let (keys, read_file) = self.own.as_ref()?;
        let path = keys.path_of(secret);
        if let Some((_, tenant)) =
            (lock(&self.known).get(&path)).filter(|it| it.0.elapsed() < SECOND)
        {
            return Some(tenant.clone());
        }
        let key: Key = serde_json::from_slice(&read_file(&path).ok()?).ok()?;
        lock(&self.known).insert(path, (Instant::now(), key.tenant.clone()));
        Some(key.tenant)
    }
}

impl Handed {
    fn read(directory: &Path) -> Self {
        let mut this = Self {
            read: Instant::now(),
            tenants: HashMap::new(),
            firsts: HashMap::new(),
            faults: Vec::new(),
        };
        let listed = fs::read_dir(directory).map_err(Error::file("list the keys in", directory));
        let entries = listed.map_err(|it| this.faults.push(with_causes(&it)));
        let mut shared = Vec::new();
        for entry in entries.into_iter().flatten().flatten() {
            let (tenant, path) = (
                entry.file_name().to_string_lossy().into_owned(),
                entry.path(),
            );
            // The kubelet keeps its own entries so, and editors their backups.
            if tenant.starts_with('.') || tenant.ends_with('~') {
                continue;
            }
            match check_tenant(&tenant).and_then(|()| text_of(&path)) {
                Ok(text) => this.add(&tenant, &path, &text, &mut shared),
                Err(error) => this.faults.push(with_causes(&error)),
            }
        }
        this.tenants.retain(|hash, _| !shared.contains(hash));
        this
    }

    /// No fault quotes its line, which may be a key with a slip in it.
    fn add(&mut self, tenant: &str, path: &Path, text: &str, shared: &mut Vec<String>) {
        let lines = text.trim_start_matches('\u{feff}').lines();
        for (number, line) in (1..).zip(lines.flat_map(|it| it.split('\r')).map(str::trim)) {
            let digits = |prefix| {
                (line.strip_prefix(prefix)).filter(|it| it.bytes().all(|it| it.is_ascii_hexdigit()))
            };
            let hash = match (digits("e2b_"), digits("sha256:")) {
                _ if line.is_empty() || line.starts_with('#') => continue,
                (Some(it), _) if it.len() >= MIN_KEY_DIGITS => {
                    self.firsts.entry(tenant.into()).or_insert(line.into());
                    hash(line)
                }
                (_, Some(it)) if it.len() == HASH_DIGITS => it.to_ascii_lowercase(),
                _ => {
                    self.faults.push(format!(
                        "line {number} of {path:?} is no key: expected e2b_ and at least {MIN_KEY_DIGITS} hexadecimal digits, or sha256: and a key's hash"
                    ));
                    continue;
                }
            };
            if let Some(other) =
                (self.tenants.insert(hash.clone(), tenant.into())).filter(|it| it != tenant)
            {
                (self.faults).push(format!("line {number} of {path:?} is a key of {other} too"));
                shared.push(hash);
            }
        }
    }
}

fn text_of(path: &Path) -> Result<String> {
    let bytes =
        keiki_text::read_bounded(path, MAX_FILE_BYTES).map_err(Error::file("read", path))?;
    keiki_text::decode(&bytes).map_err(|why| Error::Invalid(format!("{path:?}: {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "e2b_00000000000000000000000000000001";
    const SECOND: &str = "e2b_00000000000000000000000000000002";

    fn directory(files: &[(&str, &[u8])]) -> tempfile::TempDir {
        let directory = tempfile::tempdir().unwrap();
        for (name, bytes) in files {
            fs::write(directory.path().join(name), bytes).unwrap();
        }
        directory
    }

    #[test]
    fn keys_are_read_plain_or_hashed_as_editors_save_them() {
        let text = format!(
            "\u{feff}# ours\r\n\r\n sha256:{} \r\n{FIRST}",
            hash(SECOND).to_uppercase()
        );
        let keys = directory(&[
            ("a", text.as_bytes()),
            ("..data", b"?"),
            ("a~", b"?"),
            ("b", b""),
        ]);
        let ring = Keyring::open(None, Some(keys.path())).unwrap();
        assert_eq!(
            [FIRST, SECOND].map(|it| ring.tenant_of(it).unwrap()),
            ["a", "a"]
        );
        assert_eq!(
            [ring.key_of("a"), ring.key_of("b")],
            [Some(FIRST.into()), None]
        );
        assert!(ring.tenant_of(&format!("sha256:{}", hash(SECOND))).is_err());
    }

    #[test]
    fn a_fault_is_named_and_costs_only_its_own_keys() {
        for (name, bytes, wanted) in [
            ("b", &b"\ne2b_short"[..], "line 2 of"),
            ("b", b"e\x002\0", "is not UTF-8"),
            ("b", FIRST.as_bytes(), "is a key of"),
            ("b c", b"", "cannot name a tenant"),
        ] {
            let keys = directory(&[
                ("a", format!("{FIRST}\n{SECOND}").as_bytes()),
                (name, bytes),
            ]);
            let fault = Keyring::open(None, Some(keys.path()))
                .err()
                .unwrap()
                .to_string();
            assert!(
                fault.contains(wanted) && !fault.contains("short"),
                "{fault}"
            );
            let admitted =
                [FIRST, SECOND].map(|it| Handed::read(keys.path()).tenants.contains_key(&hash(it)));
            assert_eq!(admitted, [bytes != FIRST.as_bytes(), true]);
        }
    }
}
