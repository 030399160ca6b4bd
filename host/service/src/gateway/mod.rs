//! One address for many nodes. It stores nothing, so any number can run.
//!
//! `kubernetes` tells the `roster` who the nodes are, and each `link` asks its node how it stands.
//! `routes` sends most requests to the one node that their id names. A new sandbox goes where
//! `placement` says, and the rest is a `question` to several nodes, whose answers `lists` and `audit`
//! merge. `docs/kubernetes.md` is the manual.

mod audit;
mod kubernetes;
mod link;
mod lists;
mod placement;
mod question;
mod roster;
mod routes;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use self::roster::{Member, Roster};
use crate::keyring::Keyring;
use crate::listener::{accept, acceptor};
use crate::server::{on_thread, runtime};
use crate::{Error, NodeName, Result};

/// How a gateway is run.
#[derive(Clone, Debug)]
pub struct GatewaySettings {
    /// Who its nodes are.
    pub membership: Membership,
    /// The nodes' [directory of keys](crate::Settings::keys).
    pub keys: PathBuf,
    /// The tenant with whose first key it asks the nodes how they stand.
    pub operator: String,
    /// The files of a certificate chain and its key, as PEM. Without them it speaks plain HTTP.
    pub tls: Option<(PathBuf, PathBuf)>,
}

/// How a gateway knows its nodes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Membership {
    /// They are the pods of the Service and the StatefulSet of this name, in the gateway's namespace.
    Kubernetes(String),
    /// They are these.
    Fixed(Vec<(NodeName, SocketAddr)>),
}

struct Gateway {
    roster: Arc<Roster>,
    keyring: Arc<Keyring>,
    operator: String,
    is_tls: bool,
    /// For each tenant, what may yet be held of its requests and of the nodes' answers.
    budgets: Mutex<HashMap<String, Arc<Semaphore>>>,
}

/// Serves on `listener`, and calls `ready` once it knows its nodes. After `await_stop` has returned
/// it takes no connection, and returns when the last has closed.
pub fn serve_gateway(
    settings: GatewaySettings,
    listener: TcpListener,
    ready: impl FnOnce(),
    await_stop: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let tls = settings.tls.as_ref().map(acceptor).transpose()?;
    let keyring = Arc::new(Keyring::open(None, Some(&settings.keys))?);
    let GatewaySettings {
        membership,
        keys,
        operator,
        ..
    } = settings;
    if keyring.key_of(&operator).is_none() {
        return Err(Error::Invalid(format!(
            "{:?} must hold a key of the operator's that is not hashed, for the gateway's own use",
            keys.join(operator)
        )));
    }
    let gateway = Arc::new(Gateway {
        roster: Roster::new(keyring.clone(), operator.clone()),
        keyring,
        operator,
        is_tls: tls.is_some(),
        budgets: Mutex::default(),
    });
    let (runtime, stopped, closing) =
        (runtime()?, on_thread(await_stop)?, CancellationToken::new());
    listener.set_nonblocking(true)?;
    runtime.block_on(async {
        let roster = gateway.roster.clone();
        match membership {
            Membership::Kubernetes(name) => {
                _ = tokio::spawn(kubernetes::follow(name, roster.clone()).await?)
            }
            Membership::Fixed(nodes) => roster.seat(fixed(nodes)?),
        }
        let serving = tokio::spawn(accept(listener.try_into()?, tls, gateway, closing.clone()));
        let announce = async {
            roster.settle().await;
            ready();
            std::future::pending().await
        };
        tokio::select! {
            () = announce => {}
            _ = stopped => {}
        }
        closing.cancel();
        Ok(serving.await.map_err(std::io::Error::from)?)
    })
}

fn fixed(nodes: Vec<(NodeName, SocketAddr)>) -> Result<Vec<Member>> {
    let mut tags = HashMap::new();
    let member = |(name, address): (NodeName, _)| match tags.insert(name.tag(), name.clone()) {
        Some(other) => Err(Error::Invalid(format!(
            "the nodes {other} and {name} have the same letters and digits"
        ))),
        None => Ok(Member {
            name,
            address: Some(address),
            is_ready: true,
        }),
    };
    nodes.into_iter().map(member).collect()
}
