//! A gate, and all that is on either side of it.

use std::collections::HashMap;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use keiki_egress::{Authority, Event, Gate, Observer, Policy, Route, Setup, Uplink};
use keiki_protocol::Dial;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::mock::{AUTHORITY, answer, provider};

/// No packet is ever sent to it.
pub(crate) const PUBLIC: [u8; 4] = [93, 184, 215, 14];

/// A network in which every address is loopback, and a port may stand for another.
#[derive(Clone, Default)]
pub(crate) struct World(pub(crate) Arc<Mutex<Facts>>);

#[derive(Default)]
pub(crate) struct Facts {
    /// Other names are at [`PUBLIC`].
    pub(crate) names: HashMap<&'static str, Vec<IpAddr>>,
    pub(crate) ports: HashMap<u16, u16>,
    pub(crate) asked: Vec<String>,
}

impl Route for World {
    fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let mut facts = self.0.lock().unwrap();
        facts.asked.push(name.into());
        Ok(facts
            .names
            .get(name)
            .cloned()
            .unwrap_or(vec![PUBLIC.into()]))
    }

    fn is_own(&self, _: IpAddr) -> bool {
        false
    }

    fn connect(&self, address: SocketAddr, _: Duration) -> io::Result<TcpStream> {
        let mut facts = self.0.lock().unwrap();
        facts.asked.push(address.to_string());
        let port = facts
            .ports
            .get(&address.port())
            .ok_or(io::ErrorKind::ConnectionRefused)?;
        TcpStream::connect((Ipv4Addr::LOCALHOST, *port))
    }
}

pub(crate) struct Rig {
    pub(crate) gate: Gate,
    pub(crate) world: World,
    pub(crate) events: Receiver<Event>,
    switchboard: UnixStream,
}

pub(crate) fn policy(rules: &[&str]) -> Policy {
    let mut policy = Policy::default();
    rules
        .iter()
        .for_each(|rule| _ = policy.allow(rule).unwrap());
    policy
}

impl Rig {
    pub(crate) fn new(policy: Policy) -> Self {
        Self::with_uplink(policy, |uplink| uplink)
    }

    pub(crate) fn with_uplink(policy: Policy, change: impl FnOnce(Uplink) -> Uplink) -> Self {
        let ((near, switchboard), (post, events)) = (UnixStream::pair().unwrap(), mpsc::channel());
        let (gate, world, home) = (
            Gate::open("box", near).unwrap(),
            World::default(),
            tempfile::tempdir().unwrap(),
        );
        let uplink = Uplink::new(world.clone())
            .trust(AUTHORITY.pem().as_bytes())
            .unwrap();
        gate.set(Setup {
            policy: policy.into(),
            uplink: Some(change(uplink).into()),
            authority: Some(Authority::open(&home.path().join("ca")).unwrap().into()),
            observer: Some(Observer::new(move |event| drop(post.send(event.clone())))),
        });
        Self {
            gate,
            world,
            events,
            switchboard,
        }
    }

    pub(crate) fn set(&self, policy: Policy) {
        let policy = policy.into();
        self.gate.set(Setup {
            policy,
            ..Setup::clone(&self.gate.setup())
        });
    }

    /// Has the world's `port` lead to the `real` one on loopback.
    pub(crate) fn serve(&self, port: u16, real: u16) {
        self.world.0.lock().unwrap().ports.insert(port, real);
    }

    pub(crate) fn listen(&self, port: u16) -> TcpListener {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        self.serve(port, listener.local_addr().unwrap().port());
        listener
    }

    /// The names that were resolved and the addresses that were dialled, since the last call.
    pub(crate) fn asked(&self) -> Vec<String> {
        std::mem::take(&mut self.world.0.lock().unwrap().asked)
    }

    pub(crate) fn next_event(&self) -> String {
        self.events.recv().unwrap().to_string()
    }

    /// The stream, or the event that tells of the refusal.
    pub(crate) fn dial(&self, host: &str, port: u16) -> Result<UnixStream, String> {
        (&self.switchboard).write_all(&[0]).unwrap();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        recvmsg(
            &self.switchboard,
            &mut [IoSliceMut::new(&mut [0])],
            &mut rights,
            RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap();
        let socket = rights.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        let (mut stream, mut answer, host) = (UnixStream::from(socket.unwrap()), [0], host.into());
        stream
            .write_all(&Dial { host, port }.encode().unwrap())
            .unwrap();
        stream.read_exact(&mut answer).unwrap();
        match answer {
            [0] => Ok(stream),
            _ => Err(self.events.try_iter().last().unwrap().to_string()),
        }
    }

    pub(crate) fn dial_async(&self, host: &str, port: u16) -> tokio::net::UnixStream {
        let stream = self.dial(host, port).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream.try_into().unwrap()
    }

    /// Begins TLS to port 443 of `host`, trusting both the mocks' authority and the gate's.
    pub(crate) async fn tls(
        &self,
        host: &str,
        server_name: &str,
        protocol: &str,
    ) -> io::Result<TlsStream<tokio::net::UnixStream>> {
        let (mut roots, own) = (
            RootCertStore::empty(),
            self.gate.setup().authority.clone().unwrap(),
        );
        let own = CertificateDer::from_pem_slice(own.certificate().as_bytes()).unwrap();
        roots.add_parsable_certificates([own, AUTHORITY.der().clone()]);
        let mut config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        let name = server_name.to_owned().try_into().unwrap();
        TlsConnector::from(Arc::new(config))
            .connect(name, self.dial_async(host, 443))
            .await
    }

    pub(crate) async fn https(&self, host: &str, protocol: &str) -> Client {
        let stream = self.tls(host, host, protocol).await.unwrap();
        assert_eq!(
            stream.get_ref().1.alpn_protocol(),
            Some(protocol.as_bytes())
        );
        if protocol != "h2" {
            return Client::over(stream).await;
        }
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream))
            .await
            .unwrap();
        tokio::spawn(connection);
        Client::Http2(sender)
    }
}

pub(crate) type Body = http_body_util::combinators::BoxBody<Bytes, std::convert::Infallible>;

pub(crate) enum Client {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

impl Client {
    pub(crate) async fn over(
        stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static,
    ) -> Self {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection.with_upgrades());
        Self::Http1(sender)
    }

    /// `line` is a method, a host and a path.
    pub(crate) async fn send(
        &mut self,
        line: &str,
        headers: &[(&str, &str)],
        body: Body,
    ) -> Response<Incoming> {
        let [method, host, path] = Vec::from_iter(line.split(' ')).try_into().unwrap();
        let request = (headers.iter())
            .fold(Request::builder().method(method), |it, (name, value)| {
                it.header(*name, *value)
            });
        match self {
            Self::Http1(sender) => {
                sender.ready().await.unwrap();
                sender
                    .send_request(request.uri(path).header("host", host).body(body).unwrap())
                    .await
            }
            Self::Http2(sender) => {
                sender
                    .send_request(
                        request
                            .uri(format!("https://{host}{path}"))
                            .body(body)
                            .unwrap(),
                    )
                    .await
            }
        }
        .unwrap()
    }

    /// The status, the headers and the body of the answer.
    pub(crate) async fn ask(&mut self, line: &str, headers: &[(&str, &str)]) -> String {
        let (head, body) = self
            .send(line, headers, answer("").into_body())
            .await
            .into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        format!(
            "{} {:?}\n{}",
            head.status.as_u16(),
            head.headers,
            String::from_utf8_lossy(&body)
        )
    }
}
