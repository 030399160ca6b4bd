//! What the network proxy costs: its tunnel beside bare vsock, and a clone that has a policy.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};

use keiki_sandbox::egress::Policy;
use keiki_sandbox::{Network, Options, Sandbox};

use crate::contenders::{Field, KEIKI, VSOCK};
use crate::error::Context;
use crate::sample::{Measure, Sample};
use crate::transfer::{self, SERVE};
use crate::{Result, Workload, latency};

const CLONE: Measure = Measure::time("cold clone, with a policy");
const CLAIM: Measure = Measure::time("claim from a pool, with a policy");
const NAME: &str = "bench.test";

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub(crate) fn measure(field: &Field<'_>) -> Result<Vec<Sample>> {
    let (Some(snapshot), settings) = (&field.snapshot, field.settings) else {
        return Ok(Vec::new());
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).cannot("listen on loopback")?;
    let port = listener.local_addr().cannot("listen on loopback")?.port();
    let mut options = Options::default();
    options.network = network(port).map_err(keiki_sandbox::Error::from)?;

    // Its peers have no policy to give a clone, so theirs are as in the clone suite.
    let with_policy = field.cloner_with(options.network.clone());
    let cloners = [&*with_policy]
        .into_iter()
        .chain(field.cloners.iter().skip(1).map(|it| &**it));
    let mut samples =
        latency::first_results_of(field, CLONE, &Vec::from_iter(cloners), &settings.workload())?;
    if settings.is_hot() {
        samples.extend(latency::claims(field, CLAIM, &options)?);
    }

    let (mut tunnelled, mut bare) = (snapshot.spawn(&options)?, snapshot.spawn(&options)?);
    run(
        &mut tunnelled,
        &format!(
            "{SERVE}import threading
peer = socket.create_connection(('{NAME}', {port}))
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
threading.Thread(target=answer, args=[peer], daemon=True).start()"
        ),
    )?;
    let (tunnel, _) = listener.accept().cannot("accept the guest's connection")?;
    tunnel
        .set_nodelay(true)
        .cannot("accept the guest's connection")?;
    run(&mut bare, &transfer::vsock_server())?;
    let mut streams: [(_, Box<dyn Stream>); 2] = [
        (KEIKI, Box::new(tunnel)),
        (
            VSOCK,
            Box::new(bare.connect_to_vsock(transfer::PORT.into())?),
        ),
    ];
    let names = ["tunnel to the guest", "tunnel from the guest"];
    samples.extend(transfer::both_ways(field, names, &mut streams)?);
    [tunnelled, bare].into_iter().for_each(Sandbox::close);
    Ok(samples)
}

/// Every kind of thing that a policy can hold.
fn network(port: u16) -> keiki_sandbox::egress::Result<Network> {
    let mut policy = Policy::default();
    for rule in [
        "pip",
        "npm",
        "github",
        "GET https://docs.test/v1/",
        &format!("{NAME}:{port}"),
    ] {
        policy.allow(rule)?;
    }
    policy.pin(NAME, Ipv4Addr::LOCALHOST.into())?;
    policy.broker("BENCH_TOKEN@api.test", "a value that goes nowhere")?;
    Ok(policy.into())
}

fn run(sandbox: &mut Sandbox, code: &str) -> Result<()> {
    let workload = Workload::code(code, "");
    workload.check(KEIKI, &sandbox.run(&workload.job)?)
}
