//! `keiki gateway`.

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use anyhow::{Context, Result};
use keiki_service::{GatewaySettings, Membership, NodeName, serve_gateway};

use crate::door;
use crate::signals::Signals;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("nodes").required(true))]
pub(crate) struct Args {
    /// The nodes are the pods of the Service and the StatefulSet of this name, in the namespace of
    /// KUBECONFIG or of this pod
    #[arg(long, value_name = "NAME", group = "nodes")]
    kubernetes: Option<String>,
    /// Or this is a node, which runs `keiki serve --node NAME`; may be repeated
    #[arg(long, value_name = "NAME=ADDRESS:PORT", group = "nodes", value_parser = node)]
    node: Vec<(NodeName, SocketAddr)>,
    /// The same directory of keys as the nodes have
    #[arg(long, value_name = "DIR")]
    keys: PathBuf,
    #[command(flatten)]
    door: door::Args,
}

pub(crate) fn main(args: &Args, signals: &Signals) -> Result<u8> {
    let Args {
        kubernetes,
        node,
        keys,
        door,
    } = args;
    let listener = TcpListener::bind(door.listen)
        .with_context(|| format!("cannot listen on {}", door.listen))?;
    let settings = GatewaySettings {
        membership: (kubernetes.clone())
            .map_or_else(|| Membership::Fixed(node.clone()), Membership::Kubernetes),
        keys: keys.clone(),
        operator: door.operator.clone(),
        tls: door.tls(),
    };
    let announce = door.open(&listener)?;
    serve_gateway(settings, listener, announce, signals.waiter()?)?;
    Ok(0)
}

fn node(text: &str) -> Result<(NodeName, SocketAddr)> {
    let (name, address) = text
        .split_once('=')
        .context("expected one such as a=10.0.0.1:7483")?;
    Ok((name.parse()?, address.parse()?))
}
