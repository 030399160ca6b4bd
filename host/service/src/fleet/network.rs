//! A sandbox's policy: the operator's, with its tenant's secrets, less what its client gives up.

use std::sync::Arc;

use keiki_sandbox::egress::Policy;
use serde_json::json;

use super::{Fleet, Slot};
use crate::access::Access;
use crate::error::{Refusal, Reply};
use crate::keeper::Trail;
use crate::record::Wish;
use crate::vault::Secret;

/// Of one tenant. With their hosts, they fit in one policy.
const MAX_SECRETS: usize = 100;
const MAX_HOSTS: usize = 16;
const MAX_NAME_BYTES: usize = 128;

impl Fleet {
    pub(crate) fn set_access(
        &self,
        slot: &Slot,
        access: Access,
        has_internet: Option<bool>,
    ) -> Reply<()> {
        let _turn = self.turn_of(slot)?;
        let mut wish = slot.record().wish.clone();
        (wish.access.allow_out, wish.access.deny_out) = (access.allow_out, access.deny_out);
        wish.access.allow_public_traffic = access
            .allow_public_traffic
            .or(wish.access.allow_public_traffic);
        wish.has_internet = has_internet.unwrap_or(wish.has_internet);
        self.enforce(slot, &wish)?;
        let details = json!({"action": "network changed", "request": wish.access, "internet": wish.has_internet});
        slot.trail.note("", "sandbox", &details);
        Ok(self.amend(slot, |it| it.wish = wish)?)
    }

    /// Sets or removes a secret, for the live sandboxes that use it too.
    pub(crate) fn set_secret(&self, tenant: &str, name: &str, secret: Option<Secret>) -> Reply<()> {
        let details = json!({"name": name, "hosts": secret.as_ref().map(|it| &it.hosts)});
        self.vault.change(tenant, |all| {
            let Some(secret) = secret else {
                let missing =
                    || Refusal::not_found(format_args!("the secret {name:?} was not found"));
                return all.remove(name).map(drop).ok_or_else(missing);
            };
            if name.len() > MAX_NAME_BYTES || name.contains('@') || name.trim() != name {
                return Err(Refusal::bad("name: expected the name of a variable"));
            } else if !(1..=MAX_HOSTS).contains(&secret.hosts.len()) {
                return Err(Refusal::bad(format_args!(
                    "hosts: expected 1 to {MAX_HOSTS}"
                )));
            }
            self.broker(&mut Policy::default(), name, &secret)?;
            all.insert(name.into(), secret);
            match all.len() {
                ..=MAX_SECRETS => Ok(()),
                _ => Err(Refusal::too_many(format_args!(
                    "the quota is {MAX_SECRETS} secrets"
                ))),
            }
        })?;
        Trail::new(&self.books, tenant, "").note("", "secret", &details);
        drop(self.launching.write());
        for slot in self.all() {
            let is_user = |it: &crate::record::Record| {
                it.tenant == tenant && it.wish.secrets.iter().any(|it| it == name)
            };
            if is_user(&slot.record())
                && let Ok(_turn) = self.turn_of(&slot)
            {
                let wish = slot.record().wish.clone();
                // A sandbox that cannot take the change must not keep the old value.
                if self.enforce(&slot, &wish).is_err() {
                    slot.handle().iter().for_each(|it| it.end());
                }
            }
        }
        Ok(())
    }

    /// For a new sandbox. One that exists goes on without a secret that it can no longer have.
    pub(super) fn check_secrets(&self, tenant: &str, names: &[String]) -> Reply<()> {
        if names.is_empty() {
            return Ok(());
        }
        let (all, mut policy) = (self.vault.of(tenant)?, Policy::default());
        names.iter().try_for_each(|name| match all.get(name) {
            Some(secret) => self.broker(&mut policy, name, secret),
            None => Err(Refusal::not_found(format_args!(
                "secrets: {name:?} was not found"
            ))),
        })
    }

    pub(super) fn policy(&self, tenant: &str, wish: &Wish) -> Reply<Arc<Policy>> {
        let mut policy = self.settings.network.policy.clone().unwrap_or_default();
        if !wish.secrets.is_empty() {
            for (name, secret) in self.vault.of(tenant)? {
                if wish.secrets.contains(&name) {
                    let _ = self.broker(Arc::make_mut(&mut policy), &name, &secret);
                }
            }
        }
        wish.access.policy(wish.has_internet, policy)
    }

    fn broker(&self, policy: &mut Policy, name: &str, secret: &Secret) -> Reply<()> {
        let ceiling = self.settings.network.policy.clone().unwrap_or_default();
        for host in &secret.hosts {
            (policy.broker_within(&ceiling, &format!("{name}@{host}"), &secret.value))
                .map_err(Refusal::bad)?;
        }
        Ok(())
    }

    fn enforce(&self, slot: &Slot, wish: &Wish) -> Reply<()> {
        let tenant = slot.record().tenant.clone();
        let policy = Arc::unwrap_or_clone(self.policy(&tenant, wish)?);
        match slot.handle() {
            Ok(handle) => handle.call_blocking(|it| Ok(it.sandbox.set_policy(policy)?)),
            Err(_) => Ok(()),
        }
    }
}
