//! What a client asks of its sandbox's network. It can only take from what the operator admits.

use std::sync::Arc;

use keiki_sandbox::egress::Policy;
use serde::{Deserialize, Serialize};

use crate::error::{Refusal, Reply};

/// As E2B's protocol has it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Access {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) allow_out: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) deny_out: Vec<String>,
    /// If false, the guest's ports need a token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) allow_public_traffic: Option<bool>,
    /// The Host header that the guest's servers see. `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) mask_request_host: Option<String>,
}

impl Access {
    pub(crate) fn policy(&self, has_internet: bool, ceiling: Arc<Policy>) -> Reply<Arc<Policy>> {
        let everything = (!has_internet).then_some("0.0.0.0/0");
        let denied = Vec::from_iter(self.deny_out.iter().map(String::as_str).chain(everything));
        if denied.is_empty() {
            return Ok(ceiling);
        }
        let (mut policy, allowed) = (
            Policy::clone(&ceiling),
            self.allow_out.iter().map(String::as_str),
        );
        (policy.withhold(&denied, &Vec::from_iter(allowed)))
            .map_err(|why| Refusal::bad(format_args!("network: {why}")))?;
        Ok(policy.into())
    }
}
