//! A pool of clones for each template that is in use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keiki_protocol::Account;
use keiki_sandbox::{Build, Home, Options, Pool, Sandbox, Template, TemplatePool};

use crate::Result;
use crate::fleet::lock;
use crate::record::Nature;

/// E2B's SDKs ask for these by default. Unless the operator has built them, `python` stands in.
const E2B_DEFAULTS: [&str; 2] = ["base", "code-interpreter-v1"];
pub(crate) const DEFAULT: &str = "python";
/// A pool that nobody has asked for in so long is given up.
const IDLE_TIME: Duration = Duration::from_secs(15 * 60);
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub(crate) struct Depot {
    home: Home,
    size: usize,
    shelves: Mutex<HashMap<String, (Instant, Arc<Shelf>)>>,
}

/// Its locks are held while a template is warmed, which keeps no other template waiting.
#[derive(Default)]
struct Shelf {
    follower: Mutex<Option<TemplatePool>>,
    /// With the pool that it was learnt from, which a rebuild replaces.
    known: Mutex<Option<Stock>>,
}

/// A template as it is now.
#[derive(Clone)]
pub(crate) struct Stock {
    pub(crate) pool: Arc<Pool>,
    pub(crate) nature: Nature,
}

impl Depot {
    pub(crate) fn new(home: &Home, size: usize) -> Self {
        let (home, shelves) = (home.clone(), Mutex::default());
        Self {
            home,
            size,
            shelves,
        }
    }

    /// The first call for a template may have to warm it.
    pub(crate) fn stock(&self, asked: &str) -> Result<Stock> {
        let is_missing = || Template::open(&self.home, asked).is_err();
        let name = if E2B_DEFAULTS.contains(&asked) && is_missing() {
            DEFAULT
        } else {
            asked
        };
        let shelf = {
            let mut shelves = lock(&self.shelves);
            let entry = shelves
                .entry(name.into())
                .or_insert_with(|| (Instant::now(), Arc::default()));
            entry.0 = Instant::now();
            entry.1.clone()
        };
        self.fill(&shelf, name)
            .inspect_err(|_| drop(lock(&self.shelves).remove(name)))
    }

    pub(crate) fn drop_idle(&self) {
        let is_idle =
            |name: &String, it: &mut (Instant, _)| name != DEFAULT && it.0.elapsed() > IDLE_TIME;
        let idle = Vec::from_iter(lock(&self.shelves).extract_if(is_idle));
        drop(idle);
    }

    fn fill(&self, shelf: &Shelf, name: &str) -> Result<Stock> {
        let pool = match &mut *lock(&shelf.follower) {
            Some(follower) => follower.pool()?,
            none => none
                .insert(TemplatePool::new(&self.home, name, self.size)?)
                .pool()?,
        };
        let mut known = lock(&shelf.known);
        if let Some(stock) = known.as_ref().filter(|it| Arc::ptr_eq(&it.pool, &pool)) {
            return Ok(stock.clone());
        }
        let template = Template::open_or_build(&self.home, name, &Build::unattended())?;
        let nature = nature_of(&template, &mut pool.claim(&Options::default())?);
        Ok(known.insert(Stock { pool, nature }).clone())
    }
}

fn nature_of(template: &Template, sandbox: &mut Sandbox) -> Nature {
    let (machine, user) = (template.machine(), template.user().to_owned());
    let passwd = sandbox
        .files()
        .read("/etc/passwd", MAX_TABLE_BYTES)
        .unwrap_or_default();
    let home = home_of(&user, &passwd).unwrap_or("/".into());
    Nature {
        cpus: machine.cpus,
        memory_bytes: machine.memory_bytes,
        disk_bytes: machine.disk_bytes.unwrap_or(machine.memory_bytes / 2),
        directory: (template.directory())
            .map_or_else(|| home.clone(), |it| it.to_string_lossy().into()),
        user,
        home,
    }
}

/// That of `USER[:GROUP]`, by the bytes of `/etc/passwd`.
pub(crate) fn home_of(user: &str, passwd: &[u8]) -> Option<String> {
    let account = Account::resolve(
        user.split(':').next()?,
        &String::from_utf8_lossy(passwd),
        "",
    );
    account.ok().map(|it| it.home)
}
