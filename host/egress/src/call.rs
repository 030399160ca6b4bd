//! One of a guest's connections, from its request to its record.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use keiki_protocol::{DIAL_HEADER_BYTES, Dial, DialAnswer};
use rustix::io::Errno;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::event::{Objection, printable};
use crate::gate::{Shared, lock};
use crate::hello::Opening;
use crate::policy::host::Host;
use crate::policy::{Depth, Standing};
use crate::socket::Socket;
use crate::uplink::Server;
use crate::{Event, Policy, Verdict, http, tunnel};

/// How long a guest may take to say what it wants.
const ASKING_TIME: Duration = Duration::from_secs(60);

/// Why a connection ended before both of its directions had.
pub(crate) enum Break {
    Objection(Objection),
    /// One side reset it, which is that side's business.
    Reset,
}

impl From<Objection> for Break {
    fn from(objection: Objection) -> Self {
        Self::Objection(objection)
    }
}

impl From<io::Error> for Break {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Objection::failed(error).into(),
            _ => Self::Reset,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    FromGuest,
    ToGuest,
}

pub(crate) struct Call {
    pub(crate) gate: Arc<Shared>,
    pub(crate) guest: Socket,
    pub(crate) host: Host,
    /// Zero for a lookup.
    pub(crate) port: u16,
    /// Where the host has turned out to be.
    pub(crate) address: Mutex<Option<(IpAddr, Standing)>>,
    /// The names of those that have been sent.
    pub(crate) secrets: Mutex<BTreeSet<String>>,
    began: (SystemTime, Instant),
    sent: AtomicU64,
    received: AtomicU64,
    /// Set by a task that cannot return its objection, and so ends the call.
    cut: watch::Sender<Option<Objection>>,
}

pub(crate) async fn attend(gate: &Arc<Shared>, guest: Socket) {
    let dial = tokio::select! {
        dial = timeout(ASKING_TIME, hear(&guest)) => dial,
        () = gate.closed() => return,
    };
    let Ok(Ok(Dial { host, port })) = dial else {
        return;
    };
    let parsed = host.parse();
    let call = Arc::new(Call {
        gate: gate.clone(),
        guest,
        host: parsed
            .clone()
            .unwrap_or_else(|_| Host::Name(printable(&host))),
        port,
        address: Mutex::default(),
        secrets: Mutex::default(),
        began: (SystemTime::now(), Instant::now()),
        sent: AtomicU64::new(0),
        received: AtomicU64::new(0),
        cut: watch::Sender::new(None),
    });
    let refusal = match (parsed, port) {
        (Err(why), _) => Some(Objection::denied(why)),
        (Ok(host), 0) => gate.setup().policy.admit_lookup(&host).err(),
        (Ok(_), _) => match call.connect().await {
            Ok(()) => return,
            Err(objection) => Some(objection),
        },
    };
    let answer = match refusal.as_ref().map(|it| it.verdict) {
        None => DialAnswer::Admitted,
        Some(Verdict::Denied) => DialAnswer::Denied,
        Some(_) => DialAnswer::Unreachable,
    };
    refusal
        .into_iter()
        .for_each(|it| gate.record(call.event(Some(it))));
    let _ = call.guest.write_all(&[answer as u8]).await;
}

async fn hear(guest: &Socket) -> io::Result<Dial> {
    let mut header = [0; DIAL_HEADER_BYTES];
    guest.read_exact(&mut header).await?;
    let mut host = vec![0; Dial::host_bytes(header)];
    guest.read_exact(&mut host).await?;
    Ok(Dial::decode(header, &host))
}

impl Call {
    /// Makes, carries and records the connection, or says why there is none.
    async fn connect(self: &Arc<Self>) -> Result<(), Objection> {
        let (setup, limits) = (self.gate.setup(), self.gate.limits());
        let depth = setup.policy.admit(&self.host, self.port)?;
        self.gate.meter.spend(0, &limits)?;
        let _slot = Slot::take(&self.gate, limits.connections)?;
        let uplink =
            (setup.uplink.as_ref()).ok_or_else(|| Objection::failed("there is no uplink"))?;
        let server = tokio::select! {
            server = uplink.dial(self, &setup.policy, depth) => server?,
            () = self.gate.closed() => return Err(Objection::failed("the sandbox ended first")),
        };
        let ending = tokio::select! {
            biased;
            objection = self.revoked(depth) => Err(objection.into()),
            () = self.gate.closed() => Err(Break::Reset),
            ending = self.carry(server, depth) => ending,
        };
        let objection = match ending {
            Err(Break::Objection(objection)) => Some(objection),
            Ok(()) | Err(Break::Reset) => self.cut.borrow().clone(),
        };
        self.gate.record(self.event(objection));
        Ok(())
    }

    async fn carry(self: &Arc<Self>, server: Server, depth: Depth) -> Result<(), Break> {
        self.guest.write_all(&[DialAnswer::Admitted as u8]).await?;
        if depth == Depth::Tunnel {
            return tunnel::carry(self, server, None).await;
        }
        match Opening::read(&self.guest).await? {
            opening
                if opening.is_tls() && depth == Depth::PlainHttp && server.forwarder.is_none() =>
            {
                tunnel::carry(self, server, Some(opening)).await
            }
            // The proxy's state for HTTP is large, and most connections have no use for it.
            opening => Box::pin(http::carry(self, server, opening)).await,
        }
    }

    /// Returns once the connection may not go on.
    async fn revoked(&self, depth: Depth) -> Objection {
        let (mut setups, mut cuts) = (self.gate.setup.subscribe(), self.cut.subscribe());
        loop {
            let policy = setups.borrow_and_update().policy.clone();
            let cut = cuts.borrow_and_update().clone();
            if let Some(objection) = cut.or_else(|| self.still_admitted(&policy, depth).err()) {
                return objection;
            }
            tokio::select! {
                _ = setups.changed() => {}
                _ = cuts.changed() => {}
            }
        }
    }

    fn still_admitted(&self, policy: &Policy, depth: Depth) -> Result<(), Objection> {
        if policy.admit(&self.host, self.port)? > depth {
            return Err(Objection::denied(
                "the new policy reads its requests, so it must be made again",
            ));
        }
        match *lock(&self.address) {
            Some((address, standing)) => {
                policy.admit_address(&self.host, address, self.port, standing)
            }
            None => Ok(()),
        }
    }

    /// Counts bytes, and says until when the connection must rest. An error also ends the call.
    pub(crate) fn count(&self, direction: Direction, bytes: usize) -> io::Result<Option<Instant>> {
        let spent = self.gate.meter.spend(bytes as u64, &self.gate.limits());
        let rest = spent.map_err(|objection| {
            self.cut.send_replace(Some(objection));
            io::ErrorKind::QuotaExceeded
        })?;
        match direction {
            Direction::FromGuest => self.sent.fetch_add(bytes as u64, Relaxed),
            Direction::ToGuest => self.received.fetch_add(bytes as u64, Relaxed),
        };
        Ok(rest)
    }

    pub(crate) fn event(&self, objection: Option<Objection>) -> Event {
        let (time, instant) = self.began;
        let since_1970 = time.duration_since(SystemTime::UNIX_EPOCH);
        Event {
            sandbox: self.gate.sandbox.clone(),
            unix_ms: since_1970.unwrap_or_default().as_millis() as u64,
            duration_ms: instant.elapsed().as_millis() as u64,
            host: self.host.to_string(),
            address: match self.host {
                Host::Address(address) => Some(address),
                Host::Name(_) => lock(&self.address).map(|it| it.0),
            },
            port: Some(self.port).filter(|it| *it != 0),
            request: None,
            sent_bytes: self.sent.load(Relaxed),
            received_bytes: self.received.load(Relaxed),
            secrets: lock(&self.secrets).iter().cloned().collect(),
            verdict: objection.as_ref().map_or(Verdict::Allowed, |it| it.verdict),
            rule: objection.as_ref().and_then(|it| it.rule.clone()),
            reason: objection.map(|it| it.reason),
        }
    }
}

/// One of the connections that a sandbox may have at once.
struct Slot<'a>(&'a Shared);

impl<'a> Slot<'a> {
    fn take(gate: &'a Shared, limit: u32) -> Result<Self, Objection> {
        match (gate.connections.fetch_add(1, Relaxed), Self(gate)) {
            (open, slot) if open < limit => Ok(slot),
            _ => Err(Objection::denied(format_args!(
                "the sandbox is at its limit of {limit} open connections"
            ))),
        }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}
