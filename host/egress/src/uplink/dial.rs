//! From an admitted host to an open connection. The address that is checked is the one dialled.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper::{Request, Uri};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Uplink;
use crate::Policy;
use crate::call::Call;
use crate::event::Objection;
use crate::gate::lock;
use crate::policy::host::Host;
use crate::policy::{Depth, Standing, address};
use crate::runtime::blocking;

const CONNECT_TIME: Duration = Duration::from_secs(30);
/// For an address that has others after it.
const TRIAL_TIME: Duration = Duration::from_secs(3);
const MAX_ADDRESSES: usize = 16;
const KEEPALIVE_TIME: Duration = Duration::from_secs(120);

type Place = (IpAddr, Standing);

/// A connection that leads to a server.
pub(crate) struct Server {
    pub(crate) stream: TcpStream,
    /// What the server had said by the time that a proxy answered.
    pub(crate) early: Bytes,
    pub(crate) forwarder: Option<Forwarder>,
}

/// A company's proxy that is to be handed plain HTTP, since few will tunnel to port 80.
pub(crate) struct Forwarder {
    pub(crate) login: Option<HeaderValue>,
}

impl Uplink {
    pub(crate) async fn dial(
        &self,
        call: &Call,
        policy: &Policy,
        depth: Depth,
    ) -> Result<Server, Objection> {
        let (host, port, pinned) = (&call.host, call.port, policy.pinned(&call.host));
        let admit = |place: &Place| {
            *lock(&call.address) = Some(*place);
            policy.admit_address(host, place.0, port, place.1)
        };
        let places = self.locate(pinned.map_or_else(|| host.clone(), Host::Address), port);
        if let Some(proxy) = self.proxy_for(host, port).filter(|_| pinned.is_none()) {
            // The proxy chooses the address, so here one bad one is enough. It may also know
            // names that this machine's resolver does not.
            if let Ok(places) = places.await {
                places.iter().try_for_each(admit)?;
            }
            *lock(&call.address) = None;
            let is_forwarded = port == 80 && depth != Depth::Tunnel;
            let server = timeout(
                CONNECT_TIME,
                self.dial_proxy(&proxy, host.with_port(port), is_forwarded),
            );
            let server = server.await.unwrap_or_else(|elapsed| Err(elapsed.into()));
            return server.map_err(|why| {
                Objection::failed(format_args!("the upstream proxy failed: {why}"))
            });
        }

        let (mut places, mut refusal) = (places.await.map_err(Objection::failed)?, None);
        places.retain(|place| admit(place).map_err(|it| refusal = Some(it)).is_ok());
        if let (Some(refusal), []) = (refusal, &*places) {
            return Err(refusal);
        }
        let stream = self.connect(&places, port, |place| *lock(&call.address) = Some(place));
        Ok(Server {
            stream: stream.await.map_err(Objection::failed)?,
            early: Bytes::new(),
            forwarder: None,
        })
    }

    async fn locate(&self, host: Host, port: u16) -> io::Result<Vec<Place>> {
        let (route, is_api) = (self.route.clone(), self.api_ports.contains(&port));
        blocking(move || {
            let addresses = match host {
                Host::Name(name) => route.resolve(&name)?,
                Host::Address(address) => vec![address],
            };
            let place = |it: IpAddr| {
                let reached = address::reached(it);
                let standing = match is_loopback(reached) || route.is_own(reached) {
                    true if is_api => Standing::Api,
                    true => Standing::Own,
                    false => Standing::Foreign,
                };
                (it.to_canonical(), standing)
            };
            Ok(addresses
                .into_iter()
                .take(MAX_ADDRESSES)
                .map(place)
                .collect())
        })
        .await
    }

    /// Tries `places` in order, and tells `trying` of each.
    async fn connect(
        &self,
        places: &[Place],
        port: u16,
        trying: impl Fn(Place),
    ) -> io::Result<TcpStream> {
        let mut outcome = Err(io::Error::other("the name has no address"));
        for (index, place) in places.iter().enumerate() {
            let time = if index + 1 == places.len() {
                CONNECT_TIME
            } else {
                TRIAL_TIME
            };
            let (route, address) = (self.route.clone(), SocketAddr::new(place.0, port));
            trying(*place);
            outcome = blocking(move || route.connect(address, time)).await;
            if outcome.is_ok() {
                break;
            }
        }
        let stream = outcome?;
        stream.set_nonblocking(true)?;
        // The guest's kernel has had its chance to gather small writes.
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_TIME)?;
        TcpStream::from_std(stream)
    }

    fn proxy_for(&self, host: &Host, port: u16) -> Option<Intercept> {
        let is_local = match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => is_loopback(*address),
        };
        let scheme = if port == 80 { "http" } else { "https" };
        let uri: Uri = format!("{scheme}://{}", host.with_port(port))
            .parse()
            .ok()?;
        self.proxies.as_ref().filter(|_| !is_local)?.intercept(&uri)
    }

    async fn dial_proxy(
        &self,
        proxy: &Intercept,
        target: String,
        is_forwarded: bool,
    ) -> io::Result<Server> {
        let (uri, login) = (proxy.uri(), proxy.basic_auth().cloned());
        let host = uri.host().and_then(|it| it.parse().ok());
        let host = (host.filter(|_| uri.scheme_str() == Some("http")))
            .ok_or_else(|| io::Error::other("its address must begin with http://"))?;
        let port = uri.port_u16().unwrap_or(80);
        let stream = self
            .connect(&self.locate(host, port).await?, port, |_| {})
            .await?;
        if is_forwarded {
            let (early, forwarder) = (Bytes::new(), Some(Forwarder { login }));
            return Ok(Server {
                stream,
                early,
                forwarder,
            });
        }

        let mut request = Request::connect(&target).header(HOST, &target);
        if let Some(login) = login {
            request = request.header(PROXY_AUTHORIZATION, login);
        }
        let request = request
            .body(Empty::<Bytes>::new())
            .map_err(io::Error::other)?;
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
        let asking = async move {
            let response = sender
                .send_request(request)
                .await
                .map_err(io::Error::other)?;
            match response.status() {
                status if status.is_success() => {
                    hyper::upgrade::on(response).await.map_err(io::Error::other)
                }
                status => Err(io::Error::other(format!("it answered {status}"))),
            }
        };
        let driving = async { Ok(connection.with_upgrades().await) };
        let parts = tokio::try_join!(asking, driving)?
            .0
            .downcast::<TokioIo<TcpStream>>();
        let parts = parts.map_err(|_| io::Error::other("its connection was lost"))?;
        Ok(Server {
            stream: parts.io.into_inner(),
            early: parts.read_buf,
            forwarder: None,
        })
    }
}

/// Linux takes a connection to the unspecified address for one to itself.
fn is_loopback(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified()
}
