//! Roots that are made from Debian's archive: the stock templates, and any list of packages.
//!
//! Each is one layer, which mmdebstrap and a recipe from `templates/` make. The recipes are compiled
//! in, so building needs no checkout. One recipe need not give the same layer twice, so a memo says
//! which it gave.

mod assemble;
mod recipe;

use std::fs::File;
use std::thread;
use std::time::Duration;

use keiki_toolchain::{IoContext, Job, cache};

use self::recipe::Recipe;
pub use self::recipe::SUITE;
use crate::store::{TEMPORARY, name_for};
use crate::{Hold, LayerId, Memo, Result, Store};

/// The names of the stock templates.
pub const STOCK: &[&str] = &["python", "node", "browser", "base", "code-interpreter-v1"];

/// How often a build that waits for another looks again, and at its job.
const LOCK_POLL: Duration = Duration::from_millis(50);

/// A built root, and how to run programs in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stock {
    /// Its layers, the lowest first.
    pub layers: Vec<LayerId>,
    /// The environment that programs start with.
    pub env: Vec<(String, String)>,
    /// The account that programs run as.
    pub user: String,
    /// The language of its warm interpreter, as a recipe names it, if it is not left to be found.
    pub language: Option<&'static str>,
    /// The Python modules that a warm interpreter should have imported.
    pub preload: Vec<String>,
    /// For some modules, a short cell that touches what most uses of the module touch.
    pub rehearsals: Vec<(String, String)>,
}

/// The key of the [`Memo`] for the stock root `name`. It changes with the recipe.
pub fn stock_key(name: &str) -> Result<String> {
    Recipe::stock(name).map(|recipe| recipe.key())
}

/// Returns the stock root `name` from `store`, building it first if it is not there.
///
/// Finding it there takes no tool and no network.
pub fn build_stock(name: &str, store: &Store, job: &Job<'_>) -> Result<Stock> {
    get_or_build(&Recipe::stock(name)?, store, job)
}

/// As [`build_stock`], for the Debian release `suite` with `packages`, `sudo` and the account `user`.
pub fn build_debian(
    suite: &str,
    packages: &[String],
    store: &Store,
    job: &Job<'_>,
) -> Result<Stock> {
    get_or_build(&Recipe::debian(suite, packages)?, store, job)
}

fn get_or_build(recipe: &Recipe, store: &Store, job: &Job<'_>) -> Result<Stock> {
    let memo = match store.recall(&recipe.key()) {
        Some(memo) => memo,
        None => build(recipe, store, job)?,
    };
    let owned = |&(name, value): &(&str, &str)| (name.to_owned(), value.to_owned());
    Ok(Stock {
        layers: memo.layers,
        env: recipe::ENV.iter().chain(recipe.env).map(owned).collect(),
        user: recipe::USER.to_owned(),
        language: recipe.language,
        preload: recipe.preload.iter().copied().map(str::to_owned).collect(),
        rehearsals: recipe.rehearsals.iter().map(owned).collect(),
    })
}

fn build(recipe: &Recipe, store: &Store, job: &Job<'_>) -> Result<Memo> {
    let (key, scratch) = (recipe.key(), store.stage()?);
    // A root in the making holds set-user-ID programs.
    scratch.make_private()?;
    let _turn = wait_for_turn(&key, store, job)?;
    if let Some(memo) = store.recall(&key) {
        return Ok(memo);
    }
    let archive = scratch.path().join("root.tar");
    match shipped_layer(&key) {
        Some((shipped, layer)) => {
            let mut file = File::create(&archive).cannot("write", &archive)?;
            shipped.export(&layer, &mut file, job)?;
        }
        None => assemble::assemble(recipe, scratch.path(), &archive, job)?,
    }
    let layer = store.import(&mut File::open(&archive).cannot("read", &archive)?, job)?;
    let memo = Memo {
        layers: vec![layer],
        note: String::new(),
    };
    store.remember(&key, &memo).map(|()| memo)
}

/// What the recipe gave when this program was packaged, and the read-only store that has it.
fn shipped_layer(key: &str) -> Option<(Store, LayerId)> {
    let store = Store::new(cache::shipped("images")?);
    let layer = store.recall(key)?.layers.pop()?;
    Some((store, layer))
}

/// Waits for any other build of `key`. Where locks exclude nothing both build, and both succeed.
fn wait_for_turn(key: &str, store: &Store, job: &Job<'_>) -> Result<Hold> {
    let path = (store.directory().join(TEMPORARY)).join(name_for(key.as_bytes()));
    loop {
        job.check()?;
        match (File::create(&path).and_then(Hold::alone)).cannot("lock", &path)? {
            Some(turn) => return Ok(turn),
            None => job.step("waiting for another build"),
        }
        thread::sleep(LOCK_POLL);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;
    use std::sync::atomic::AtomicBool;

    use keiki_toolchain::Progress;

    use super::*;

    #[test]
    fn a_second_build_waits_for_the_first_and_takes_its_layer() {
        let directory = tempfile::tempdir().unwrap();
        let (store, quiet) = (Store::new(directory.path()), Job::unattended());
        let layers = vec![store.import(&mut &[0; 1024][..], &quiet).unwrap()];
        let key = stock_key("node").unwrap();
        let first = Mutex::new(Some(wait_for_turn(&key, &store, &quiet).unwrap()));
        let finish_first = |progress: Progress<'_>| {
            assert_eq!(progress.step, "waiting for another build");
            let (layers, note) = (layers.clone(), String::new());
            store.remember(&key, &Memo { layers, note }).unwrap();
            first.lock().unwrap().take();
        };
        let never = AtomicBool::new(false);
        let second = build_stock("node", &store, &Job::new(&never, &finish_first));
        assert_eq!(second.unwrap().layers, layers);
    }
}
