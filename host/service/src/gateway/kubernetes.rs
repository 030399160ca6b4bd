//! The nodes as Kubernetes has them.
//!
//! A Service's EndpointSlices have the pods' addresses. A pod that has none yet, or that is gone for
//! the moment, is in no slice, so the StatefulSet says which there should be. One whose volume has
//! yet to be made has stored nothing, and is not missed.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::{Stream, StreamExt, future};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::runtime::watcher::{Config, Event};
use kube::runtime::{WatchStreamExt, reflector, watcher};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;

use super::roster::{Member, Roster};
use crate::error::with_causes;
use crate::{Error, NodeName, Result};

/// Returns what keeps `roster` current. While the API server is away, that stays as it was.
pub(super) async fn follow(name: String, roster: Arc<Roster>) -> Result<impl Future<Output = ()>> {
    let client = Client::try_default().await.map_err(|why| {
        Error::Invalid(format!(
            "cannot find Kubernetes, by KUBECONFIG or a pod's account: {why}"
        ))
    })?;
    let label = format!("kubernetes.io/service-name={name}");
    let slices = watch::<EndpointSlice>(&client, Config::default().labels(&label));
    let sets = watch::<StatefulSet>(
        &client,
        Config::default().fields(&format!("metadata.name={name}")),
    );
    let claims = watch::<PersistentVolumeClaim>(&client, Config::default());
    Ok(async move {
        let (mut slices, mut sets, mut claims) = (pin!(slices), pin!(sets), pin!(claims));
        let mut known = (None, None, None);
        loop {
            tokio::select! {
                Some(it) = slices.next() => known.0 = Some(it),
                Some(it) = sets.next() => known.1 = Some(it),
                Some(it) = claims.next() => known.2 = Some(it),
                else => return,
            }
            if let (Some(slices), Some(sets), Some(claims)) = &known {
                roster.seat(members(slices, sets, claims));
            }
        }
    })
}

/// All the objects that match, whenever they change.
fn watch<K>(client: &Client, config: Config) -> impl Stream<Item = Vec<Arc<K>>> + use<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::default_namespaced(client.clone()), config);
    events
        .default_backoff()
        .reflect(writer)
        .filter_map(move |event| {
            future::ready(match event {
                // The store has the old list until the new one is whole.
                Ok(Event::Init | Event::InitApply(_)) => None,
                Ok(_) => Some(store.state()),
                Err(error) => {
                    tracing::warn!(
                        error = with_causes(&error),
                        "cannot watch the {}",
                        K::plural(&())
                    );
                    None
                }
            })
        })
}

fn members(
    slices: &[Arc<EndpointSlice>],
    sets: &[Arc<StatefulSet>],
    claims: &[Arc<PersistentVolumeClaim>],
) -> Vec<Member> {
    let is_made = |it: &PersistentVolumeClaim| {
        it.status
            .as_ref()
            .is_some_and(|it| it.phase.as_deref() != Some("Pending"))
    };
    let made = Vec::from_iter(
        claims
            .iter()
            .filter(|it| is_made(it))
            .filter_map(|it| it.metadata.name.as_ref()),
    );
    let wanted = sets.iter().flat_map(|it| pods_of(it).into_iter().flatten());
    let wanted = wanted.filter(|pod| {
        let end = format!("-{}", pod.name);
        made.iter().any(|it| it.ends_with(&end))
    });
    let found =
        (slices.iter()).flat_map(|slice| slice.endpoints.iter().filter_map(|it| member(slice, it)));
    // A pod may be in two slices while it moves, and is in one for each kind of address.
    let mut all = Vec::from_iter(wanted.chain(found));
    all.sort_by_key(|it| (it.is_ready, it.address));
    BTreeMap::from_iter(all.into_iter().map(|it| (it.name.clone(), it)))
        .into_values()
        .collect()
}

fn pods_of(set: &StatefulSet) -> Option<impl Iterator<Item = Member>> {
    let (name, spec) = (set.metadata.name.as_ref()?, set.spec.as_ref()?);
    let first = spec.ordinals.as_ref().and_then(|it| it.start).unwrap_or(0);
    let ordinals = first..first.saturating_add(spec.replicas.unwrap_or(1));
    let names = ordinals.filter_map(move |it| node_name(&format!("{name}-{it}")));
    Some(names.map(|name| Member {
        name,
        address: None,
        is_ready: false,
    }))
}

fn member(slice: &EndpointSlice, endpoint: &Endpoint) -> Option<Member> {
    let port = slice.ports.as_ref()?.first()?.port?.try_into().ok()?;
    Some(Member {
        name: node_name(endpoint.target_ref.as_ref()?.name.as_ref()?)?,
        address: Some(SocketAddr::new(
            endpoint.addresses.first()?.parse().ok()?,
            port,
        )),
        // Kubernetes has it that no word means ready.
        is_ready: endpoint.conditions.as_ref().and_then(|it| it.ready) != Some(false),
    })
}

fn node_name(pod: &str) -> Option<NodeName> {
    pod.parse()
        .map_err(|error| tracing::error!(%error, "a pod is left out"))
        .ok()
}

#[test]
fn the_members_are_the_pods_that_there_are_and_those_that_there_should_be() {
    use serde_json::{from_value, json};
    let pod = |name, address, ready| json!({"addresses": [address], "conditions": {"ready": ready}, "targetRef": {"name": name}});
    let slice = |endpoints| {
        from_value(json!({"metadata": {}, "addressType": "IPv4", "ports": [{"port": 7}], "endpoints": endpoints})).unwrap()
    };
    let slices = [
        slice(json!([
            pod("n-0", "10.0.0.1", true),
            pod("n-2", "10.0.0.3", false)
        ])),
        slice(json!([pod("n-0", "10.0.0.9", false)])),
        slice(json!(null)),
    ];
    let set =
        json!({"metadata": {"name": "n"}, "spec": {"replicas": 4, "selector": {}, "template": {}}});
    let claims = [
        ("home-n-1", "Bound"),
        ("home-n-3", "Pending"),
        ("home-n-4", "Bound"),
    ]
    .map(|(name, phase)| json!({"metadata": {"name": name}, "status": {"phase": phase}}));
    let found = members(
        &slices,
        &[from_value(set).unwrap()],
        &claims.map(|it| from_value(it).unwrap()),
    );
    let shown = found
        .iter()
        .map(|it| format!("{} {:?} {}", it.name, it.address, it.is_ready));
    assert_eq!(
        Vec::from_iter(shown),
        [
            "n-0 Some(10.0.0.1:7) true",
            "n-1 None false",
            "n-2 Some(10.0.0.3:7) false"
        ]
    );
}
