//! API keys. Each is a file that is named by the key's hash, so that they can be made and revoked
//! while a service runs, and none can be read back.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use keiki_sandbox::Home;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use time::OffsetDateTime;

use crate::private::write_private;
use crate::{Error, Result, token};

const ID_DIGITS: usize = 12;
const MAX_TENANT_BYTES: usize = 64;

/// The keys of one home.
#[derive(Clone, Debug)]
pub struct Keys(PathBuf);

/// What is known of a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Key {
    /// The start of its hash, by which it is revoked.
    pub id: String,
    /// Whose it is. The keys of one tenant see the same sandboxes.
    pub tenant: String,
    /// When it was made.
    #[serde(with = "time::serde::rfc3339")]
    pub created: OffsetDateTime,
}

impl Keys {
    /// Those in `home`.
    pub fn new(home: &Home) -> Self {
        Self(home.keys().join("api"))
    }

    /// Whether no key has ever been made.
    pub fn is_new(&self) -> bool {
        !self.0.exists()
    }

    /// Makes a key for `tenant`, and returns it. It cannot be shown again.
    pub fn create(&self, tenant: &str) -> Result<String> {
        check_tenant(tenant)?;
        // The SDKs insist on this form.
        let secret = format!("e2b_{}", token::random::<20>()?);
        let key = Key {
            id: hash(&secret).chars().take(ID_DIGITS).collect(),
            tenant: tenant.into(),
            created: OffsetDateTime::now_utc(),
        };
        write_private(
            &self.path_of(&secret),
            serde_json::json!(key).to_string().as_bytes(),
        )
        .map(|()| secret)
        .map_err(Error::file("write a key in", &self.0))
    }

    /// All of them, oldest first.
    pub fn list(&self) -> Result<Vec<Key>> {
        let mut keys = Vec::from_iter(self.files()?.into_iter().map(|it| it.1));
        keys.sort_by_key(|it| it.created);
        Ok(keys)
    }

    /// Removes the key with this [id](Key::id). A service refuses it within a second.
    pub fn revoke(&self, id: &str) -> Result<()> {
        let (path, _) = (self.files()?.into_iter().find(|it| it.1.id == id)).ok_or_else(|| {
            Error::Invalid("there is no key with that id; `keiki key list` shows them".into())
        })?;
        fs::remove_file(&path).map_err(Error::file("remove", &path))
    }

    pub(crate) fn path_of(&self, secret: &str) -> PathBuf {
        self.0.join(hash(secret)).with_extension("json")
    }

    fn files(&self) -> Result<Vec<(PathBuf, Key)>> {
        let entries = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.map_err(Error::file("list", &self.0))?,
        };
        let read = |path: PathBuf| {
            let key = fs::read(&path).and_then(|it| Ok(serde_json::from_slice(&it)?));
            Ok((path.clone(), key.map_err(Error::file("read", &path))?))
        };
        let paths = entries.flatten().map(|it| it.path());
        paths
            .filter(|it| it.extension() == Some("json".as_ref()))
            .map(read)
            .collect()
    }
}

pub(crate) fn check_tenant(name: &str) -> Result<()> {
    let is_plain = |it: u8| it.is_ascii_alphanumeric() || b"._-".contains(&it);
    match (1..=MAX_TENANT_BYTES).contains(&name.len()) && name.bytes().all(is_plain) {
        true => Ok(()),
        false => Err(Error::Invalid(format!(
            "{name:?} cannot name a tenant: use up to {MAX_TENANT_BYTES} letters, digits, dots, dashes and underscores"
        ))),
    }
}

pub(crate) fn hash(secret: &str) -> String {
    token::hex(&Sha256::digest(secret))
}

#[test]
fn a_key_is_stored_only_as_its_hash_and_revoked_by_its_id() {
    let directory = tempfile::tempdir().unwrap();
    let keys = Keys::new(&Home::new(directory.path()).unwrap());
    let [first, second] = ["a", "b"].map(|tenant| keys.create(tenant).unwrap());
    let stored = fs::read_to_string(keys.path_of(&first)).unwrap();
    assert!(!format!("{stored}{:?}", keys.path_of(&first)).contains(&first[4..]));
    keys.revoke(&keys.list().unwrap()[0].id).unwrap();
    assert!(!keys.path_of(&first).exists() && keys.path_of(&second).exists());
    assert!(keys.create("../a").is_err() && keys.revoke("").is_err());
}
