//! The records that outlive the service, in SQLite.

use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::{Connection, ErrorCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::lock;
use crate::{Error, Result};

const VERSION: u32 = 1;

/// One process holds it for as long as it runs, so a home has one service. A change is safe from
/// that process's death at once, and from the host's after a [sync](Self::sync).
pub(crate) struct Store(Mutex<Connection>);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Sandbox = 1,
    Snapshot = 2,
    Template = 3,
    Layer = 4,
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.busy_timeout(Duration::ZERO)?;
        let prepared = connection.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
             CREATE TABLE IF NOT EXISTS records (kind INTEGER, id TEXT, json TEXT NOT NULL, PRIMARY KEY (kind, id));",
        );
        if prepared
            .as_ref()
            .err()
            .and_then(|it| it.sqlite_error_code())
            == Some(ErrorCode::DatabaseBusy)
        {
            return Err(Error::Invalid(format!(
                "another service is using {path:?}; give this one its own KEIKI_HOME"
            )));
        }
        prepared?;
        match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 | VERSION => connection.pragma_update(None, "user_version", VERSION)?,
            _ => {
                return Err(Error::Invalid(format!(
                    "{path:?} was written by a later keiki; upgrade this one"
                )));
            }
        }
        Ok(Self(connection.into()))
    }

    pub(crate) fn all<T: DeserializeOwned>(&self, kind: Kind) -> Result<Vec<T>> {
        let connection = lock(&self.0);
        let mut query = connection.prepare("SELECT json FROM records WHERE kind = ?")?;
        let rows = query.query_map([kind as u8], |row| row.get::<_, String>(0))?;
        let damaged = |why| {
            Error::Invalid(format!(
                "a record in the service's database is damaged: {why}"
            ))
        };
        rows.map(|text| serde_json::from_str(&text?).map_err(damaged))
            .collect()
    }

    pub(crate) fn put(&self, kind: Kind, id: &str, record: &impl Serialize) -> Result<()> {
        let text = serde_json::to_string(record).map_err(std::io::Error::from)?;
        let connection = lock(&self.0);
        connection
            .prepare_cached("INSERT OR REPLACE INTO records VALUES (?, ?, ?)")?
            .execute((kind as u8, id, text))?;
        Ok(())
    }

    pub(crate) fn remove(&self, kind: Kind, id: &str) -> Result<()> {
        let connection = lock(&self.0);
        connection
            .prepare_cached("DELETE FROM records WHERE kind = ? AND id = ?")?
            .execute((kind as u8, id))?;
        Ok(())
    }

    pub(crate) fn sync(&self) -> Result<()> {
        Ok(lock(&self.0).query_row("PRAGMA wal_checkpoint(FULL)", [], |_| Ok(()))?)
    }
}

#[test]
fn records_outlive_their_service_and_a_second_one_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let open = || Store::open(&directory.path().join("db"));
    let store = open().unwrap();
    for (kind, id, value) in [
        (Kind::Sandbox, "a", 1),
        (Kind::Sandbox, "a", 2),
        (Kind::Snapshot, "a", 3),
    ] {
        store.put(kind, id, &value).unwrap();
    }
    store.remove(Kind::Snapshot, "a").unwrap();
    assert!(
        open()
            .err()
            .unwrap()
            .to_string()
            .starts_with("another service")
    );
    drop(store);
    let store = open().unwrap();
    assert_eq!(
        [Kind::Sandbox, Kind::Snapshot].map(|it| store.all::<u8>(it).unwrap()),
        [vec![2], vec![]]
    );
}

#[test]
fn the_records_of_format_1_are_read() {
    use crate::record::{Record, SnapshotRecord, TemplateRecord};

    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&copy, include_bytes!("../../../tests/formats/1/service.db")).unwrap();
    let store = Store::open(copy.path()).unwrap();
    let sandbox: Record = store.all(Kind::Sandbox).unwrap().remove(0);
    assert_eq!(sandbox.wish.metadata["kept"], "yes");
    assert!(sandbox.saved.is_some());
    let snapshot: SnapshotRecord = store.all(Kind::Snapshot).unwrap().remove(0);
    assert_eq!(snapshot.sandbox, sandbox.id);
    let template: TemplateRecord = store.all(Kind::Template).unwrap().remove(0);
    let ((tenant, _), _): ((String, std::path::PathBuf), u64) =
        store.all(Kind::Layer).unwrap().remove(0);
    assert_eq!([tenant, template.tenant], ["default", "default"]);
}
