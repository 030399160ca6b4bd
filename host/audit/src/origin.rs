//! The record of a local sandbox's start.

use std::path::Path;

use keiki_sandbox::egress::Policy;
use keiki_sandbox::{Description, Mount, Options};
use serde_json::{Value, json};

/// The details for a sandbox with `options` and `policy`, of the template or the `saved` snapshot `from`.
pub fn sandbox_start(
    from: &str,
    saved: Option<&Description>,
    options: &Options,
    policy: &Policy,
) -> Value {
    let whole = |path: &Path| {
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.into());
        whole.to_string_lossy().into_owned()
    };
    let with_directory = saved.filter(|it| it.workspace.is_some());
    let directory = (options.workspace.as_deref()).or_else(|| saved?.workspace.as_deref());
    let is_kept = |old: &&Mount| options.mounts.iter().all(|new| new.path != old.path);
    let kept = saved.iter().flat_map(|it| &it.mounts).filter(is_kept);
    json!({
        "action": if saved.is_some() { "resumed" } else { "created" },
        "from": from,
        "directory": directory.map(whole),
        "mode": with_directory.map_or(options.workspace_mode, |it| it.workspace_mode),
        "mounts": Vec::from_iter(kept.chain(&options.mounts).map(|it| whole(&it.directory))),
        "network": network(policy),
    })
}

/// A policy's rules, without its secrets' values.
pub fn network(policy: &Policy) -> Value {
    json!({"allow": policy.rules(), "secrets": policy.grants(), "hosts": policy.pins()})
}
