//! A pool of clones for each template that is in use.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keiki_protocol::Account;
use keiki_sandbox::{Home, Options, Pool, Template, TemplatePool};

use crate::capacity::check_room;
use crate::fleet::{TENANTS_PREFIX, sizes_in};
use crate::lock;
use crate::record::Nature;
use crate::{Result, Settings};

/// A pool that nobody has asked for in so long is given up.
const IDLE_TIME: Duration = Duration::from_mins(15);
/// A pool that has not run dry in so long is halved.
const CALM_TIME: Duration = Duration::from_mins(1);
/// Beyond this, and the operator's own, the pool that has been idle longest is given up.
const MAX_POOLS: usize = 32;
const MAX_TABLE_BYTES: u64 = 1 << 20;

pub(crate) struct Depot {
    home: Home,
    sizes: RangeInclusive<usize>,
    lasting: Vec<String>,
    shelves: Mutex<HashMap<String, (Instant, Arc<Shelf>)>>,
}

/// Its locks are held while a template is warmed, which keeps no other template waiting.
#[derive(Default)]
struct Shelf {
    follower: Mutex<Option<TemplatePool>>,
    /// With the pool that it was learnt from, which a rebuild replaces.
    known: Mutex<Option<(Stock, Demand)>>,
    is_known: AtomicBool,
}

/// A template as it is now.
#[derive(Clone)]
pub(crate) struct Stock {
    pub(crate) pool: Arc<Pool>,
    pub(crate) nature: Nature,
}

/// The size that a pool should have.
struct Demand {
    size: usize,
    misses: u64,
    since: Instant,
}

impl Demand {
    /// `misses` is the pool's count so far.
    fn follow(&mut self, misses: u64, now: Instant, sizes: &RangeInclusive<usize>) -> usize {
        let wanted = if std::mem::replace(&mut self.misses, misses) < misses {
            (2 * self.size).max(1)
        } else if now >= self.since + CALM_TIME {
            self.size / 2
        } else {
            return self.size;
        };
        (self.size, self.since) = (wanted.min(*sizes.end()).max(*sizes.start()), now);
        self.size
    }
}

impl Depot {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            home: settings.home.clone(),
            sizes: settings.pool.clone(),
            lasting: settings.templates.clone(),
            shelves: Mutex::default(),
        }
    }

    /// The first call for a template may have to warm it.
    pub(crate) fn stock(&self, name: &str) -> Result<Stock> {
        let shelf = {
            let mut shelves = lock(&self.shelves);
            let entry = shelves
                .entry(name.into())
                .or_insert_with(|| (Instant::now(), Arc::default()));
            entry.0 = Instant::now();
            entry.1.clone()
        };
        self.fill(&shelf, name).inspect_err(|_| self.give_up(name))
    }

    pub(crate) fn give_up(&self, name: &str) {
        let shelf = lock(&self.shelves).remove(name);
        drop(shelf);
    }

    /// Has each pool follow its demand, and gives up those that have none.
    pub(crate) fn tend(&self) {
        let mut shelves = Vec::from_iter(lock(&self.shelves).clone());
        shelves.sort_by_key(|(name, (used, _))| (!self.lasting.contains(name), used.elapsed()));
        for (rank, (name, (used, shelf))) in shelves.into_iter().enumerate() {
            let is_spare = used.elapsed() > IDLE_TIME || rank >= self.lasting.len() + MAX_POOLS;
            if is_spare && !self.lasting.contains(&name) {
                self.give_up(&name);
            } else if let Ok(Some((stock, demand))) = shelf.known.try_lock().as_deref_mut() {
                (stock.pool).resize(demand.follow(
                    stock.pool.misses(),
                    Instant::now(),
                    &self.sizes_of(&name),
                ));
            }
        }
    }

    /// The clones that are ready, by template.
    pub(crate) fn ready(&self) -> Vec<(String, usize)> {
        let count = |it: &Shelf| {
            Some(
                it.known
                    .try_lock()
                    .ok()?
                    .as_ref()?
                    .0
                    .pool
                    .ready_pids()
                    .len(),
            )
        };
        let shelves = lock(&self.shelves).clone().into_iter();
        shelves
            .filter_map(|(name, it)| Some((name, count(&it.1)?)))
            .collect()
    }

    /// The operator's templates that have a pool.
    pub(crate) fn warm(&self) -> Vec<String> {
        let shelves = lock(&self.shelves);
        // One that is being filled may yet turn out to be no template.
        let is_known = |it: &Shelf| it.is_known.load(Relaxed);
        let known = shelves
            .iter()
            .filter(|(name, it)| !name.starts_with(TENANTS_PREFIX) && is_known(&it.1));
        known.map(|it| it.0.clone()).collect()
    }

    /// Ready clones are in no quota, so a tenant's template has them only while it is in demand.
    fn sizes_of(&self, name: &str) -> RangeInclusive<usize> {
        let least = if name.starts_with(TENANTS_PREFIX) {
            0
        } else {
            *self.sizes.start()
        };
        least..=if check_room().is_ok() {
            *self.sizes.end()
        } else {
            least
        }
    }

    fn fill(&self, shelf: &Shelf, name: &str) -> Result<Stock> {
        let size = *self.sizes_of(name).start();
        let pool = match &mut *lock(&shelf.follower) {
            Some(follower) => follower.pool()?,
            none => none
                .insert(TemplatePool::new(&self.home, name, size)?)
                .pool()?,
        };
        let mut known = lock(&shelf.known);
        if let Some((stock, _)) = known.as_ref().filter(|it| Arc::ptr_eq(&it.0.pool, &pool)) {
            return Ok(stock.clone());
        }
        let template = Template::open(&self.home, name)?;
        let nature = nature_of(&template, &pool)?;
        let demand = Demand {
            size,
            misses: pool.misses(),
            since: Instant::now(),
        };
        shelf.is_known.store(true, Relaxed);
        Ok(known.insert((Stock { pool, nature }, demand)).0.clone())
    }
}

fn nature_of(template: &Template, pool: &Pool) -> Result<Nature> {
    let mut sandbox = pool.claim(&Options::default())?;
    let (machine, user) = (template.machine(), template.user().to_owned());
    let passwd = sandbox
        .files()
        .read("/etc/passwd", MAX_TABLE_BYTES)
        .unwrap_or_default();
    let home = home_of(&user, &passwd).unwrap_or("/".into());
    Ok(Nature {
        cpus: machine.cpus,
        memory_bytes: machine.memory_bytes,
        disk_bytes: machine.disk_bytes.unwrap_or(machine.memory_bytes / 2),
        directory: (template.directory())
            .map_or_else(|| home.clone(), |it| it.to_string_lossy().into()),
        user,
        home,
        is_in_workspace: false,
        staged: None,
        host_directory: None,
        shared_bytes: sizes_in(pool.snapshot().directory())?.0,
    })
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

#[test]
fn a_pool_doubles_when_it_runs_dry_and_halves_when_it_is_calm() {
    let since = Instant::now();
    let mut demand = Demand {
        size: 2,
        misses: 0,
        since,
    };
    let sizes = [
        (0, 1),
        (1, 2),
        (9, 3),
        (20, 4),
        (20, 50),
        (20, 70),
        (20, 140),
        (20, 210),
    ]
    .map(|(misses, time)| demand.follow(misses, since + Duration::from_secs(time), &(2..=10)));
    assert_eq!(sizes, [2, 4, 8, 10, 10, 5, 2, 2]);
}
