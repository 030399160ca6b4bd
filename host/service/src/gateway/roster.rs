//! The nodes that there are, each of which is asked how it stands once a second.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::sync::SetOnce;

use super::link::Link;
use crate::NodeName;
use crate::fleet::Usage;
use crate::keyring::Keyring;
use crate::lock;
use crate::node::tag_in;

const POLL_TIME: Duration = Duration::from_secs(1);

/// A node as the membership has it.
pub(super) struct Member {
    pub(super) name: NodeName,
    pub(super) address: Option<SocketAddr>,
    pub(super) is_ready: bool,
}

pub(super) struct Roster {
    /// By their tags.
    links: Mutex<BTreeMap<String, Arc<Link>>>,
    keyring: Arc<Keyring>,
    operator: String,
    seated: SetOnce<()>,
    settled: SetOnce<()>,
}

impl Roster {
    pub(super) fn new(keyring: Arc<Keyring>, operator: String) -> Arc<Self> {
        Arc::new(Self {
            links: Mutex::default(),
            keyring,
            operator,
            seated: SetOnce::new(),
            settled: SetOnce::new(),
        })
    }

    /// Makes these the nodes. One that stays where it was keeps its connections.
    pub(super) fn seat(self: &Arc<Self>, members: Vec<Member>) {
        let mut links = lock(&self.links);
        let mut earlier = std::mem::take(&mut *links);
        for member in members {
            let (tag, is_ready) = (member.name.tag(), member.is_ready);
            let stays = earlier
                .get(&tag)
                .is_some_and(|it| it.address == member.address);
            let link = stays
                .then(|| earlier.remove(&tag))
                .flatten()
                .unwrap_or_else(|| {
                    let link = Arc::new(Link::new(member));
                    tokio::spawn(self.clone().poll(Arc::downgrade(&link)));
                    link
                });
            link.set_ready(is_ready);
            links.insert(tag, link);
        }
        earlier.values().for_each(|it| it.give_up());
        let _ = self.seated.set(());
    }

    /// Returns once the first members are known, and those that are ready have had time to answer.
    pub(super) async fn settle(&self) {
        self.seated.wait().await;
        for link in self.all() {
            link.await_first_word().await;
        }
        let _ = self.settled.set(());
    }

    pub(super) fn is_settled(&self) -> bool {
        self.settled.initialized()
    }

    pub(super) fn all(&self) -> Vec<Arc<Link>> {
        lock(&self.links).values().cloned().collect()
    }

    /// The node that made the sandbox, the snapshot or the build.
    pub(super) fn maker_of(&self, id: &str) -> Option<Arc<Link>> {
        lock(&self.links).get(tag_in(id)?).cloned()
    }

    async fn poll(self: Arc<Self>, link: Weak<Link>) {
        while let Some(link) = link.upgrade() {
            let key = self.keyring.key_of(&self.operator).unwrap_or_default();
            link.poll(&key, &self.usage_beside(&link)).await;
            drop(link);
            tokio::time::sleep(POLL_TIME).await;
        }
    }

    fn usage_beside(&self, link: &Link) -> HashMap<String, Usage> {
        let mut sums = HashMap::<_, Usage>::new();
        let others = self.all().into_iter().filter(|it| it.name != link.name);
        for report in others.filter_map(|it| it.report()) {
            for (tenant, usage) in &report.usage {
                let sum = sums.entry(tenant.clone()).or_default();
                *sum = sum.plus(*usage);
            }
        }
        sums
    }
}
