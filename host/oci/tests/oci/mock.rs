//! An HTTP server on loopback that answers as a test tells it to, one request to a connection.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::fixture::Blobs;

const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone)]
pub(crate) struct Request {
    /// The method and the target: `GET /v2/`.
    pub(crate) line: String,
    pub(crate) body: Vec<u8>,
    /// How many times the same line came before.
    pub(crate) repeats: usize,
    headers: HashMap<String, String>,
}

impl Request {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub(crate) fn has(&self, text: &str) -> bool {
        self.line.contains(text)
    }
}

pub(crate) struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
    /// Where in the body to stop.
    cut: Option<usize>,
    /// Whether to keep the connection open until the client gives up.
    stall: bool,
}

/// An answer. With the status 0, nothing at all is sent.
pub(crate) fn reply(status: u16, body: impl Into<Vec<u8>>) -> Reply {
    Reply {
        status,
        headers: String::new(),
        body: body.into(),
        cut: None,
        stall: false,
    }
}

impl Reply {
    pub(crate) fn header(mut self, name: &str, value: impl AsRef<str>) -> Self {
        self.headers += &format!("{name}: {}\r\n", value.as_ref());
        self
    }

    pub(crate) fn cut(mut self, after: usize) -> Self {
        self.cut = Some(after.min(self.body.len()));
        self
    }

    pub(crate) fn stall(mut self) -> Self {
        self.stall = true;
        self
    }
}

impl Blobs {
    /// What a plain registry with these blobs would say.
    pub(crate) fn answer(&self, request: &Request) -> Reply {
        match self.0.get(request.line.rsplit('/').next().unwrap()) {
            Some(content) => reply(200, content.clone()),
            None => reply(404, ""),
        }
    }
}

pub(crate) struct Mock {
    /// Its address and port.
    pub(crate) host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    pub(crate) fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let requests = Arc::new(Mutex::default());
        let shared = Arc::new((answer, Arc::clone(&requests)));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = Arc::clone(&shared);
                thread::spawn(move || serve(&stream, &shared.0, &shared.1));
            }
        });
        Self { host, requests }
    }

    pub(crate) fn serving(blobs: Blobs) -> Self {
        Self::start(move |request| blobs.answer(request))
    }

    /// The name of its image.
    pub(crate) fn image(&self) -> String {
        format!("{}/app", self.host)
    }

    /// The requests so far that have `text` in their first line.
    pub(crate) fn seen(&self, text: &str) -> Vec<Request> {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|r| r.has(text)).cloned().collect()
    }
}

fn serve(
    mut stream: &TcpStream,
    answer: &dyn Fn(&Request) -> Reply,
    log: &Mutex<Vec<Request>>,
) -> io::Result<()> {
    let mut input = BufReader::new(stream);
    if matches!(input.fill_buf()?, [] | [TLS_HANDSHAKE, ..]) {
        return stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
    }
    let lines = input.by_ref().lines().map_while(Result::ok);
    let mut lines = lines.take_while(|line| !line.is_empty());
    let line = lines.next().unwrap().replace(" HTTP/1.1", "");
    let header = |line: String| {
        let (name, value) = line.split_once(": ").unwrap();
        (name.to_lowercase(), value.to_owned())
    };
    let headers: HashMap<_, _> = lines.map(header).collect();
    let mut body = vec![
        0;
        headers
            .get("content-length")
            .map_or(0, |n| n.parse().unwrap())
    ];
    input.read_exact(&mut body)?;
    let mut requests = log.lock().unwrap();
    let request = Request {
        repeats: requests
            .iter()
            .filter(|earlier| earlier.line == line)
            .count(),
        line,
        body,
        headers,
    };
    requests.push(request.clone());
    drop(requests);
    // As a proxy, it plays the far end of the tunnel too.
    if request.has("CONNECT ") {
        stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        return serve(stream, answer, log);
    }
    let reply = answer(&request);
    if reply.status != 0 {
        let (status, headers, bytes) = (reply.status, reply.headers, reply.body.len());
        let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {bytes}\r\n");
        stream.write_all(format!("{head}Connection: close\r\n\r\n").as_bytes())?;
        stream.write_all(&reply.body[..reply.cut.unwrap_or(bytes)])?;
    }
    if reply.stall {
        io::copy(&mut input, &mut io::sink())?;
    }
    Ok(())
}
