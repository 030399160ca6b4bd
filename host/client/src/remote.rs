//! Requests to one sandbox.

use std::io::{BufReader, Read};

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{AsSendBody, Body, SendBody};

use crate::service::{json_of, text_at, with_query};
use crate::{Client, Error, Result};

/// E2B's protocol has commands and files at one port, and code at another.
pub(crate) const DAEMON_PORT: &str = "49983";
const CODE_PORT: &str = "49999";

/// A sandbox of the service's. Dropping this does not end it.
#[derive(Clone)]
pub struct Remote {
    pub(crate) client: Client,
    pub(crate) id: String,
    pub(crate) token: String,
    pub(crate) is_paused: bool,
}

impl Remote {
    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether it was paused when it was found.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Asks for one of E2B's actions on it, such as `pause` or `fork`.
    pub fn act(&self, action: &str, body: &Value) -> Result<Value> {
        self.client
            .call("POST", &format!("/sandboxes/{}/{action}", self.id), body)
    }

    /// Ends it.
    pub fn kill(&self) -> Result<()> {
        self.client
            .call("DELETE", &format!("/sandboxes/{}", self.id), &Value::Null)
            .map(drop)
    }

    /// Runs a cell, and returns what it has printed and then its value.
    pub fn run_code(&self, code: &str) -> Result<String> {
        let answer = self.send(
            CODE_PORT,
            "POST",
            "/execute",
            &[],
            json!({"code": code}).to_string(),
        )?;
        let lines =
            serde_json::Deserializer::from_reader(BufReader::new(answer.into_body().into_reader()));
        let mut shown = String::new();
        for line in lines.into_iter() {
            let line: Value = line.map_err(Error::malformed)?;
            match &*text_at(&line, "/type")? {
                "stdout" | "result" => shown += &text_at(&line, "/text")?,
                "error" => return Err(Error::refused(&Value::Null, line)),
                _ => {}
            }
        }
        Ok(shown)
    }

    /// The bytes of a file.
    pub fn read(&self, path: &str) -> Result<impl Read + use<>> {
        let answer = self.send(
            DAEMON_PORT,
            "GET",
            &with_query("/files", "path", path),
            &[],
            (),
        )?;
        Ok(answer.into_body().into_reader())
    }

    /// Makes all of `bytes` a file, and makes its parents.
    pub fn write(&self, path: &str, bytes: &mut dyn Read) -> Result<()> {
        let (path, body) = (
            with_query("/files", "path", path),
            SendBody::from_reader(bytes),
        );
        json_of(self.send(DAEMON_PORT, "POST", &path, &[], body)?).map(drop)
    }

    /// False too if nothing is there.
    pub fn is_directory(&self, path: &str) -> bool {
        let answer = self.ask("/filesystem.Filesystem/Stat", &json!({"path": path}));
        answer
            .and_then(|it| text_at(&it, "/entry/type"))
            .is_ok_and(|it| it == "FILE_TYPE_DIRECTORY")
    }

    pub(crate) fn ask(&self, method: &str, message: &Value) -> Result<Value> {
        let headers = [("content-type", "application/json")];
        json_of(self.send(DAEMON_PORT, "POST", method, &headers, message.to_string())?)
    }

    pub(crate) fn send(
        &self,
        port: &str,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: impl AsSendBody,
    ) -> Result<Response<Body>> {
        let own = [
            ("e2b-sandbox-id", &*self.id),
            ("e2b-sandbox-port", port),
            ("x-access-token", &self.token),
        ];
        self.client
            .send(method, path, &[&own, headers].concat(), body)
    }
}
