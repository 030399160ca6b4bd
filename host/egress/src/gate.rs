//! One sandbox's way out.
//!
//! Its monitor can create no socket. For each connection that the guest begins, it writes a byte to
//! the *switchboard*, and is answered with a byte and one end of a new socket pair.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio::io::Interest;
use tokio::sync::{Notify, watch};

use crate::meter::Meter;
use crate::socket::Socket;
use crate::{
    Authority, Error, Event, Limits, Observer, Policy, Result, Uplink, Verdict, call, runtime,
};

/// Sockets beyond the limit on connections, for lookups and for telling the guest of that limit.
const SPARE_SOCKETS: u32 = 32;
/// The different denials that are kept until they are taken. The observer hears of all.
const MAX_DENIALS: usize = 100;
/// Connections that carry nothing for so long have delivered what they were given.
const QUIET_TIME: Duration = Duration::from_millis(500);
/// A connection ends at once when it is told to, unless the observer holds it up.
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// All that a gate goes by.
#[derive(Clone, Debug, Default)]
pub struct Setup {
    /// What the guest may reach.
    pub policy: Arc<Policy>,
    /// How it is reached. Without one, nothing is.
    pub uplink: Option<Arc<Uplink>>,
    /// Signs for the hosts whose TLS is opened. Without one, those cannot be reached.
    pub authority: Option<Arc<Authority>>,
    /// Hears of every connection.
    pub observer: Option<Observer>,
}

/// Serves one sandbox's connections. Dropping it cuts them, and waits until each is on record.
pub struct Gate(Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) sandbox: String,
    pub(crate) setup: watch::Sender<Arc<Setup>>,
    pub(crate) meter: Meter,
    pub(crate) connections: AtomicU32,
    is_closed: watch::Sender<bool>,
    denials: Mutex<Vec<Event>>,
    sockets: Mutex<u32>,
    /// A socket has closed: for the switchboard's task, and for the owner's thread.
    room: Notify,
    fewer: Condvar,
}

impl Gate {
    /// Answers the monitor at the other end of `switchboard`, and admits nothing as yet.
    pub fn open(sandbox: &str, switchboard: UnixStream) -> Result<Self> {
        let runtime = runtime::get().map_err(Error::Start)?;
        let _inside = runtime.enter();
        let switchboard = Socket::new(switchboard).map_err(Error::Start)?;
        let shared = Arc::new(Shared {
            sandbox: sandbox.into(),
            setup: watch::Sender::default(),
            meter: Meter::default(),
            connections: AtomicU32::new(0),
            is_closed: watch::Sender::new(false),
            denials: Mutex::default(),
            sockets: Mutex::default(),
            room: Notify::new(),
            fewer: Condvar::new(),
        });
        let gate = shared.clone();
        runtime.spawn(async move {
            tokio::select! {
                () = gate.closed() => {}
                _ = gate.answer(&switchboard) => {}
            }
        });
        Ok(Self(shared))
    }

    /// Goes by `setup` from now on, and cuts the connections that it would not have made so.
    pub fn set(&self, setup: Setup) {
        self.0.setup.send_replace(setup.into());
    }

    /// What it goes by.
    pub fn setup(&self) -> Arc<Setup> {
        self.0.setup()
    }

    /// The first 100 different denials since the last call. Each is here before the guest knows.
    pub fn take_denials(&self) -> Vec<Event> {
        std::mem::take(&mut lock(&self.0.denials))
    }

    /// Waits for up to `time` while connections are still carrying bytes.
    pub fn settle(&self, time: Duration) {
        let began = Instant::now();
        loop {
            let bytes = self.0.meter.bytes();
            if self.0.empties_within(QUIET_TIME)
                || (self.0.meter.bytes() == bytes && !self.0.meter.is_uploading())
                || began.elapsed() >= time
            {
                return;
            }
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.is_closed.send_replace(true);
        self.0.empties_within(CLOSING_TIME);
    }
}

impl Shared {
    pub(crate) fn setup(&self) -> Arc<Setup> {
        self.setup.borrow().clone()
    }

    pub(crate) fn limits(&self) -> Limits {
        let mut limits = self.setup.borrow().policy.limits;
        limits.connections = limits.connections.min(Limits::MAX_CONNECTIONS);
        limits
    }

    pub(crate) async fn closed(&self) {
        let _ = self.is_closed.subscribe().wait_for(|it| *it).await;
    }

    pub(crate) fn record(&self, event: Event) {
        if let Some(observer) = &self.setup().observer {
            observer.tell(&event);
        }
        let mut denials = lock(&self.denials);
        if event.verdict == Verdict::Denied
            && denials.len() < MAX_DENIALS
            && !denials.iter().any(|it| it.repeats(&event))
        {
            denials.push(event);
        }
    }

    fn empties_within(&self, time: Duration) -> bool {
        let waited = (self.fewer).wait_timeout_while(lock(&self.sockets), time, |it| *it > 0);
        waited.is_ok_and(|(sockets, _)| *sockets == 0)
    }

    /// Ends when the monitor has.
    async fn answer(self: &Arc<Self>, switchboard: &Socket) -> io::Result<()> {
        loop {
            switchboard.read_exact(&mut [0]).await?;
            self.meter.attempt(&self.limits()).await;
            while *lock(&self.sockets) >= self.limits().connections + SPARE_SOCKETS {
                self.room.notified().await;
            }
            // Without descriptors to spare, the answer is a bare byte and the guest is refused.
            let pair = UnixStream::pair().and_then(|(near, far)| Ok((Socket::new(near)?, far)));
            let (near, far) = pair.ok().unzip();
            if let Some(guest) = near {
                *lock(&self.sockets) += 1;
                tokio::spawn(self.clone().attend(guest));
            }
            let rights = Vec::from_iter(far.iter().map(AsFd::as_fd));
            switchboard
                .when(Interest::WRITABLE, |it| hand_over(it, &rights))
                .await?;
        }
    }

    async fn attend(self: Arc<Self>, guest: Socket) {
        call::attend(&self, guest).await;
        *lock(&self.sockets) -= 1;
        self.room.notify_one();
        self.fewer.notify_all();
    }
}

fn hand_over(switchboard: BorrowedFd<'_>, sockets: &[BorrowedFd<'_>]) -> rustix::io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(sockets));
    sendmsg(
        switchboard,
        &[IoSlice::new(&[0])],
        &mut rights,
        SendFlags::NOSIGNAL,
    )
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
