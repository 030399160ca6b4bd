//! `keiki serve` and `keiki gateway`, as processes.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use keiki_client::{Client, Remote};
use serde_json::json;
use tempfile::TempDir;

use super::new_directory;
use crate::error::Context;
use crate::latency::POOL_SIZE;
use crate::{Error, Result, Settings};

/// No sandbox may end by itself.
const LIFETIME_SECONDS: u32 = 86_400;
const NODE: &str = "bench";

/// It has a home of its own, with the usual one's templates.
pub(crate) struct Service {
    pub(crate) server: Server,
    home: TempDir,
}

pub(crate) struct Server {
    pub(crate) process: Child,
    url: String,
    key: String,
}

impl Service {
    pub(crate) fn start(settings: &Settings) -> Result<Self> {
        let (home, usual) = (new_directory()?, settings.home.path());
        for name in ["cache", "templates", "warm"] {
            let linked = fs::create_dir_all(usual.join(name)).and_then(|()| {
                std::os::unix::fs::symlink(usual.join(name), home.path().join(name))
            });
            linked.cannot("make a home for the service")?;
        }
        let made = keiki(settings, home.path())
            .args(["key", "create", "default"])
            .output();
        let key = String::from_utf8_lossy(&made.cannot("make a key")?.stdout).into();
        let mut command = keiki(settings, home.path());
        command.args([
            "serve",
            "--node",
            NODE,
            "--template",
            settings.template.name(),
        ]);
        command.arg(format!("--pool={POOL_SIZE}"));
        command.args([
            "--max-sandboxes=1000000",
            "--max-memory=1000T",
            "--max-rate=1000000",
        ]);
        Ok(Self {
            server: Server::start("keiki serve", command, key)?,
            home,
        })
    }

    /// One that has this for its only node.
    pub(crate) fn gateway(&self, settings: &Settings) -> Result<Server> {
        let (keys, Server { url, key, .. }) = (self.home.path().join("keys"), &self.server);
        (fs::create_dir(&keys).and_then(|()| fs::write(keys.join("default"), key)))
            .cannot("hand over a key")?;
        let mut command = keiki(settings, self.home.path());
        command.args(["gateway", "--keys"]).arg(keys);
        command.arg(format!(
            "--node={NODE}={}",
            url.trim_start_matches("http://")
        ));
        Server::start("keiki gateway", command, key.clone())
    }
}

impl Server {
    fn start(monitor: &'static str, mut command: Command, key: String) -> Result<Self> {
        let process = command
            .arg("--listen=127.0.0.1:0")
            .stderr(Stdio::piped())
            .spawn();
        let mut this = Self {
            process: process.cannot("start the service")?,
            url: String::new(),
            key,
        };
        let log =
            (this.process.stderr.take().into_iter()).flat_map(|it| BufReader::new(it).lines());
        let (mut lines, mut last) = (log.map_while(io::Result::ok), String::new());
        while let Some(line) = lines.next() {
            if let Some(url) = line.strip_prefix("keiki: serving at ") {
                this.url = url.into();
                thread::spawn(move || lines.count());
                return Ok(this);
            }
            last = line;
        }
        Err(Error::Peer {
            monitor,
            problem: format!("did not start: {last}"),
        })
    }

    pub(crate) fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.url, &self.key)?)
    }
}

impl Drop for Server {
    /// SIGTERM would have it save every sandbox.
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// As E2B's SDKs do.
pub(crate) fn create(client: &Client, settings: &Settings) -> Result<Remote> {
    let request = json!({"templateID": settings.template.name(), "timeout": LIFETIME_SECONDS});
    Ok(client.described(&client.call("POST", "/v2/sandboxes", &request)?)?)
}

fn keiki(settings: &Settings, home: &Path) -> Command {
    let mut command = Command::new(&settings.keiki);
    command.env("KEIKI_HOME", home).stdin(Stdio::null());
    command
}
