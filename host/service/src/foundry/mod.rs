//! Tenants' builds of templates, from the request for one to its end. They are not stored.

mod plan;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keiki_audit::Excerpt;
use keiki_sandbox::{Build, Cache, Progress};
use serde_json::json;
use time::OffsetDateTime;
use tokio::sync::Semaphore;

pub(crate) use self::plan::Plan;
use crate::error::{Refusal, Reply, with_causes};
use crate::fleet::{Account, Fleet, home_name, template_id};
use crate::keeper::Trail;
use crate::lock;
use crate::record::{Staged, TemplateRecord};

const AT_ONCE: usize = 2;
/// The unfinished builds of one tenant, and those whose logs are kept.
const MAX_OPEN: usize = 16;
const MAX_KEPT: usize = 256;
/// For the uploads, then for the work, and then for the log to be read.
const STAGE_TIME: Duration = Duration::from_hours(1);
const MAX_LOG_LINES: usize = 2000;

pub(crate) struct Foundry {
    orders: Mutex<HashMap<String, Arc<Order>>>,
    furnaces: Semaphore,
}

/// One build.
pub(crate) struct Order {
    /// It cannot be guessed, and so also admits uploads.
    pub(crate) id: String,
    pub(crate) tenant: String,
    /// What the template will be called: at least one name.
    pub(crate) names: Vec<String>,
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    /// By the hashes that the client gave them. An upload names no build, so those that wait for
    /// the same template share this.
    pub(crate) files: Arc<Mutex<HashMap<String, Arc<Staged>>>>,
    pub(crate) report: Mutex<Report>,
    cancel: AtomicBool,
}

pub(crate) struct Report {
    pub(crate) state: State,
    since: Instant,
    /// When it had its turn.
    began: Option<Instant>,
    pub(crate) log: Vec<(OffsetDateTime, String)>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum State {
    Waiting,
    Building,
    Ready,
    Failed(String),
}

impl Default for Foundry {
    fn default() -> Self {
        Self {
            orders: Mutex::default(),
            furnaces: Semaphore::new(AT_ONCE),
        }
    }
}

impl Foundry {
    pub(crate) fn order(
        &self,
        id: String,
        tenant: String,
        names: Vec<String>,
        cpus: Option<u8>,
        memory_bytes: Option<u64>,
    ) -> Reply<Arc<Order>> {
        let mut orders = lock(&self.orders);
        let own = orders.values().filter(|it| it.tenant == tenant).cloned();
        let (open, ended): (Vec<_>, Vec<_>) =
            own.partition(|it| matches!(it.state(), State::Waiting | State::Building));
        if open.len() >= MAX_OPEN {
            return Err(Refusal::too_many(format_args!(
                "the quota is {MAX_OPEN} builds at once"
            )));
        } else if ended.len() >= MAX_KEPT {
            let oldest = ended.iter().min_by_key(|it| lock(&it.report).since);
            oldest.map(|it| orders.remove(&it.id));
        }
        let twin = open.iter().find(|it| it.names.first() == names.first());
        let order = Arc::new(Order {
            id,
            files: twin.map(|it| it.files.clone()).unwrap_or_default(),
            tenant,
            names,
            cpus,
            memory_bytes,
            report: Mutex::new(Report {
                state: State::Waiting,
                since: Instant::now(),
                began: None,
                log: Vec::new(),
            }),
            cancel: AtomicBool::new(false),
        });
        orders.insert(order.id.clone(), order.clone());
        Ok(order)
    }

    pub(crate) fn find(&self, is_wanted: impl Fn(&Order) -> bool) -> Reply<Arc<Order>> {
        let found = lock(&self.orders)
            .values()
            .find(|it| is_wanted(it))
            .cloned();
        found.ok_or_else(|| Refusal::not_found("the build was not found"))
    }

    pub(crate) fn forget_old(&self) {
        let mut orders = lock(&self.orders);
        let is_open = |it: &&Arc<Order>| matches!(it.state(), State::Waiting | State::Building);
        let needed = Vec::from_iter(orders.values().filter(is_open).map(|it| it.files.clone()));
        orders.retain(|_, it| {
            if !needed.iter().any(|files| Arc::ptr_eq(files, &it.files)) {
                lock(&it.files).clear();
            }
            let report = lock(&it.report);
            let is_old = report.since.elapsed() > STAGE_TIME;
            it.cancel.fetch_or(
                report.began.is_some_and(|it| it.elapsed() > STAGE_TIME),
                Relaxed,
            );
            !is_old || report.state == State::Building
        });
    }

    pub(crate) fn cancel(&self) {
        self.furnaces.close();
        lock(&self.orders)
            .values()
            .for_each(|it| it.cancel.store(true, Relaxed));
    }
}

impl Order {
    pub(crate) fn template(&self) -> String {
        template_id(&self.tenant, self.names.first().map_or("", String::as_str))
    }

    pub(crate) fn state(&self) -> State {
        lock(&self.report).state.clone()
    }

    /// Returns once the plan has been found sound and put on record.
    pub(crate) fn start(self: &Arc<Self>, fleet: &Arc<Fleet>, plan: Plan) -> Reply<()> {
        let mut recipe = plan.recipe(self, fleet)?;
        (recipe.cpus, recipe.memory_bytes) = (self.cpus, self.memory_bytes);
        let (trail, mut report) = (
            Trail::new(&fleet.books, &self.tenant, &self.id),
            lock(&self.report),
        );
        if report.state != State::Waiting {
            return Err(Refusal::bad("the build has been started already"));
        }
        let details = json!({"names": self.names, "plan": Excerpt::of(plan.for_the_record().to_string().as_bytes())});
        let run = trail.begin("build", &details)?;
        (report.state, report.since) = (State::Building, Instant::now());
        let (this, fleet) = (self.clone(), fleet.clone());
        tokio::spawn(async move {
            let (order, theirs, own) = (this.clone(), trail.clone(), fleet.clone());
            let share = fleet.admission.share_of(&this.tenant);
            let _own_turn = share.building.acquire().await;
            let done = match fleet.foundry.furnaces.acquire().await {
                Ok(_turn) => {
                    fleet
                        .lane(&this.tenant)
                        .change(move |_| order.build(&own, &plan, &recipe, &theirs))
                        .await
                }
                Err(_) => Err(Refusal::busy("the service is stopping")),
            };
            trail.note(
                &run,
                "exit",
                &json!({"exit_code": u8::from(done.is_err()), "reason": "exited"}),
            );
            let mut report = lock(&this.report);
            report.state = done.map_or_else(|it| State::Failed(it.message), |()| State::Ready);
            report.since = Instant::now();
        });
        Ok(())
    }

    fn build(
        &self,
        fleet: &Arc<Fleet>,
        plan: &Plan,
        recipe: &keiki_sandbox::Recipe,
        trail: &Trail,
    ) -> Reply<()> {
        lock(&self.report).began = Some(Instant::now());
        let tell = |progress: Progress<'_>| {
            let log = &mut lock(&self.report).log;
            if log.len() < MAX_LOG_LINES && log.last().is_none_or(|it| it.1 != progress.step) {
                log.push((OffsetDateTime::now_utc(), progress.step.into()));
            }
        };
        let (home, build) = (&fleet.settings.home, Build::new(&self.cancel, &tell));
        let (_hold, mut network) = (home.hold_images()?, fleet.settings.network.clone());
        network.observer = Some(trail.observer());
        fleet.room(&self.tenant)?;
        crate::capacity::check_room()?;
        // A step's failure is the tenant's, and not one for the service's log.
        let failed = |error: keiki_sandbox::Error| Refusal::bad(with_causes(&error));
        let ((foundation, free), tenant) = (
            plan.foundation(&self.tenant, fleet, &build)?,
            self.tenant.clone(),
        );
        let foundation = foundation.charged_to(Arc::new(Account {
            fleet: fleet.clone(),
            tenant,
            free,
        }));
        let mut cache = if plan.is_forced() {
            Cache::Refresh
        } else {
            Cache::Use
        };
        for name in &self.names {
            let (id, tenant) = (template_id(&self.tenant, name), self.tenant.clone());
            let template =
                (foundation.build(home, &home_name(&id), recipe, cache, &network, &build))
                    .map_err(failed)?;
            let warm = template.warm(&template.machine(), &build).map_err(failed)?;
            drop(warm);
            fleet.add_template(
                &template,
                TemplateRecord {
                    id,
                    tenant,
                    built: OffsetDateTime::now_utc(),
                },
            )?;
            cache = Cache::Use;
        }
        Ok(())
    }
}
