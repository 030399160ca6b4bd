//! As much of HTTP/1.1 as the API and the metadata service speak.

use std::io::Write;

const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;

pub(crate) const JSON: &str = "application/json";
pub(crate) const TEXT: &str = "text/plain";

#[derive(Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    /// Without any scheme and host.
    pub(crate) path: String,
    headers: Vec<(String, String)>,
    pub(crate) body: Vec<u8>,
    /// Whether the connection ends after the response.
    pub(crate) is_last: bool,
}

/// What the bytes that have come so far amount to.
#[derive(Debug)]
pub(crate) enum Parsed {
    Whole(Request),
    Partial,
    /// The client will send the body once it has been told [`CONTINUE`].
    Hesitant,
    /// For this reason. Nothing after it can be understood either.
    Invalid(String),
}

pub(crate) const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

impl Request {
    /// Takes the first request out of `input`, if it is all there.
    pub(crate) fn take(input: &mut Vec<u8>, max_body_bytes: usize) -> Parsed {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut head = httparse::Request::new(&mut headers);
        let head_bytes = match head.parse(input.get(..MAX_HEAD_BYTES).unwrap_or(input)) {
            Ok(httparse::Status::Complete(bytes)) => bytes,
            Ok(_) if input.len() < MAX_HEAD_BYTES => return Parsed::Partial,
            Ok(_) => {
                return Parsed::Invalid(format!(
                    "the request's head has more than {MAX_HEAD_BYTES} bytes"
                ));
            }
            Err(error) => return Parsed::Invalid(format!("the request is not HTTP/1: {error}")),
        };
        let target = head.path.unwrap_or_default();
        let after_host = |rest: &str| {
            rest.find('/')
                .and_then(|at| rest.get(at..))
                .unwrap_or("/")
                .to_owned()
        };
        let pair = |it: &httparse::Header<'_>| {
            (
                it.name.to_owned(),
                String::from_utf8_lossy(it.value).into_owned(),
            )
        };
        let mut request = Self {
            method: head.method.unwrap_or_default().into(),
            path: target
                .strip_prefix("http://")
                .map_or(target.into(), after_host),
            headers: head.headers.iter().map(pair).collect(),
            body: Vec::new(),
            is_last: false,
        };
        request.is_last = request.says("Connection", "close")
            || (head.version == Some(0) && !request.says("Connection", "keep-alive"));
        if request.header("Transfer-Encoding").is_some()
            && !request.says("Transfer-Encoding", "identity")
        {
            return Parsed::Invalid(
                "a body needs a Content-Length, and no Transfer-Encoding".into(),
            );
        }
        let end = match request
            .header("Content-Length")
            .map_or(Ok(0), |(_, it)| it.parse::<usize>())
        {
            Ok(bytes) if bytes <= max_body_bytes => head_bytes.saturating_add(bytes),
            Ok(bytes) => {
                return Parsed::Invalid(format!(
                    "the body has {bytes} bytes, and the limit is {max_body_bytes}"
                ));
            }
            Err(_) => return Parsed::Invalid("the Content-Length is not a number".into()),
        };
        if input.len() >= end {
            request.body = input.drain(..end).skip(head_bytes).collect();
            return Parsed::Whole(request);
        }
        if request.says("Expect", "100-continue") {
            Parsed::Hesitant
        } else {
            Parsed::Partial
        }
    }

    /// The header's name as the client spelled it, and its value.
    pub(crate) fn header(&self, name: &str) -> Option<(&str, &str)> {
        let found = self
            .headers
            .iter()
            .find(|(it, _)| it.eq_ignore_ascii_case(name));
        found.map(|(name, value)| (name.as_str(), value.trim()))
    }

    pub(crate) fn says(&self, name: &str, value: &str) -> bool {
        self.header(name)
            .is_some_and(|(_, it)| it.eq_ignore_ascii_case(value))
    }
}

#[derive(Debug)]
pub(crate) struct Response {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(String, String)>,
    /// With its type.
    pub(crate) body: Option<(&'static str, String)>,
}

impl Response {
    pub(crate) const NO_CONTENT: Self = Self {
        status: 204,
        headers: Vec::new(),
        body: None,
    };

    pub(crate) fn new(status: u16, kind: &'static str, body: impl Into<String>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Some((kind, body.into())),
        }
    }

    pub(crate) fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub(crate) fn encode(&self, is_last: bool, output: &mut Vec<u8>) {
        let connection = if is_last { "close" } else { "keep-alive" };
        // Writing to a vector cannot fail. The reason phrase is optional (RFC 9112, section 4).
        let _ = write!(
            output,
            "HTTP/1.1 {} \r\nServer: keiki-vmm\r\nConnection: {connection}\r\n",
            self.status
        );
        for (name, value) in &self.headers {
            let _ = write!(output, "{name}: {value}\r\n");
        }
        let _ = match &self.body {
            Some((kind, body)) => write!(
                output,
                "Content-Type: {kind}\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            ),
            None => write!(output, "\r\n"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_come_out_whole_however_they_are_cut() {
        let text =
            b"PUT http://localhost/a HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}GET / HTTP/1.0\n\n";
        let (mut input, mut seen) = (Vec::new(), Vec::new());
        for byte in text {
            input.push(*byte);
            if let Parsed::Whole(it) = Request::take(&mut input, 2) {
                seen.push((it.path, it.body, it.is_last));
            }
        }
        assert_eq!(
            seen,
            [
                ("/a".into(), b"{}".to_vec(), false),
                ("/".into(), Vec::new(), true)
            ]
        );
    }

    #[test]
    fn what_cannot_be_framed_is_refused_with_its_reason() {
        let endless = format!("GET /{}", "a".repeat(MAX_HEAD_BYTES));
        for (text, reason) in [
            ("PUT / HTTP/1.1\r\nContent-Length: 3\r\n\r\n", "limit is 2"),
            (
                "PUT / HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
                "not a number",
            ),
            (
                "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n",
                "Content-Length",
            ),
            ("\x16\x03\x01", "not HTTP"),
            (&endless, "more than 8192"),
        ] {
            let parsed = Request::take(&mut text.into(), 2);
            assert!(
                matches!(&parsed, Parsed::Invalid(it) if it.contains(reason)),
                "{parsed:?}"
            );
        }
    }
}
