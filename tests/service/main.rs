//! `keiki serve`, `gateway` and `mcp`, through the real SDKs. The clients run here, and the service on
//! KVM or in an emulated host. `make test` installs the SDKs.

#![expect(clippy::unwrap_used, reason = "this is how tests fail")]

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;

use keiki_emulator::{Choice, Placement, choose};
use keiki_sandbox::{Build, Home, Template};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const KEIKI: &str = match option_env!("KEIKI_TESTED_PROGRAM") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_keiki"),
};
const UNITTEST: &str = "-Bmunittest";
const NETWORK: &str = "--allow a.test --add-host a.test:127.0.0.1";

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

struct Site {
    /// It has the usual home's stock templates, and nothing else of it.
    home: TempDir,
    /// For workspaces.
    root: TempDir,
    /// A client's standard input, where it may take the service's traces.
    collector: TcpListener,
    has_traces: bool,
    /// Whether guests too trust the mocks, as they would a public site.
    guests_trust_mocks: bool,
}

/// It is killed if a test fails.
struct Service {
    process: Child,
    url: String,
}

impl Site {
    fn new() -> Self {
        let usual = Home::from_env().unwrap();
        for name in ["python", "base", "code-interpreter-v1"] {
            Template::open_or_build(&usual, name, &Build::unattended()).unwrap();
        }
        let [home, root] = [(); 2].map(|()| tempfile::tempdir_in(usual.path()).unwrap());
        let script = repository().join("tests/service/site.sh");
        succeed(
            Command::new("sh")
                .arg(script)
                .arg(usual.path())
                .current_dir(&home),
        );
        let collector = TcpListener::bind("127.0.0.1:0").unwrap();
        Self {
            home,
            root,
            collector,
            has_traces: false,
            guests_trust_mocks: false,
        }
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let choice = std::env::var("KEIKI_HOST").map_or(Choice::Auto, |it| it.parse().unwrap());
        let is_here = choose(choice).unwrap() == Placement::Here;
        let mut command = Command::new(program);
        command
            .env("KEIKI_HOME", self.home.path())
            .env("KEIKI_HOST", if is_here { "kvm" } else { "emulated" })
            .env("SSL_CERT_FILE", self.home.path().join("ca.pem"))
            .env("NO_PROXY", "*");
        command
    }

    fn keiki(&self, line: &str) -> Command {
        let mut command = self.command(KEIKI);
        command
            .args(line.split_whitespace())
            .current_dir(&self.home);
        command
    }

    fn serve(&self, options: &str) -> Service {
        let mut command = self.keiki(&format!(
            "serve --listen 127.0.0.1:0 --pool 1 --max-pool 2 {options}"
        ));
        command.arg(format!(
            "--workspace-root=ours={}",
            self.root.path().display()
        ));
        if self.has_traces {
            let collector = format!("http://{}", self.collector.local_addr().unwrap());
            command.env("OTEL_EXPORTER_OTLP_ENDPOINT", collector);
        }
        if self.guests_trust_mocks {
            command.env("KEIKI_PROXY_CA", self.home.path().join("ca.pem"));
        }
        Service::start(command)
    }

    /// Runs a client with the keys of two tenants.
    fn client(&self, service: &Service, program: PathBuf, args: &[&str]) {
        let key = |tenant| {
            succeed(&mut self.keiki(&format!("key create {tenant}")))
                .trim()
                .to_owned()
        };
        self.client_with(
            service,
            self.client_of(program, args),
            ["ours", "theirs"].map(key),
        );
    }

    fn client_with(&self, service: &Service, mut command: Command, [ours, theirs]: [String; 2]) {
        command.envs(["E2B_API_URL", "E2B_SANDBOX_URL", "KEIKI_URL"].map(|it| (it, &service.url)));
        command.envs([
            ("E2B_API_KEY", &ours),
            ("KEIKI_API_KEY", &ours),
            ("OTHER_KEY", &theirs),
        ]);
        succeed(&mut command);
    }

    fn client_of(&self, program: PathBuf, args: &[&str]) -> Command {
        let mut command = self.command(program);
        command
            .args(args)
            .current_dir(repository().join("tests/service"))
            .stdin(OwnedFd::from(self.collector.try_clone().unwrap()))
            .env("KEIKI", KEIKI)
            .env("WORKSPACE_ROOT", self.root.path())
            .env("PYTHONPATH", repository().join("clients/python"))
            .env(
                "NODE_PATH",
                repository().join("target/node-tools/node_modules"),
            );
        command
    }

    fn python(&self, service: &Service, tests: &str) {
        self.client(service, python(), &[UNITTEST, tests]);
    }
}

fn python() -> PathBuf {
    repository().join("target/venv/bin/python")
}

impl Service {
    fn start(mut command: Command) -> Self {
        let mut process = command
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut lines = lines.map_while(Result::ok).inspect(|it| eprintln!("{it}"));
        let url = lines.find_map(|it| Some(it.strip_prefix("keiki: serving at ")?.to_owned()));
        thread::spawn(move || lines.count());
        Self {
            process,
            url: url.unwrap(),
        }
    }

    fn stop(mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        self.process.wait().unwrap().code()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{stdout}{stderr}");
    stdout
}

/// Serves E2B's `clients`, and then checks the audit log that they leave.
fn serve_e2b(clients: impl FnOnce(&Site, &Service)) {
    let site = Site::new();
    let service = site.serve(&format!("--max-sandboxes 6 --operator ours {NETWORK}"));
    clients(&site, &service);
    assert_eq!(service.stop(Signal::TERM), Some(0));
    succeed(&mut site.keiki("audit verify"));
}

#[test]
fn e2bs_sdks_work_unchanged() {
    serve_e2b(|site, service| {
        site.python(service, "sdk");
        site.client(service, "node".into(), &["sdk.cjs"]);
    });
}

#[test]
fn e2bs_template_builds_work_unchanged() {
    serve_e2b(|site, service| site.python(service, "builds"));
}

#[test]
fn keikis_own_routes_serve_its_package_and_its_command_line() {
    let mut site = Site::new();
    (site.has_traces, site.guests_trust_mocks) = (true, true);
    // A warm snapshot that trusts this site's authority is of no use to the usual home.
    std::fs::remove_file(site.home.path().join("warm")).unwrap();
    // Room for two saves. In the emulated host each has its own copy of the template's memory.
    site.python(
        &site.serve(&format!("--template python --max-storage 300M {NETWORK}")),
        "own",
    );
}

#[test]
fn a_restart_loses_no_sandbox_and_a_crash_only_those_that_were_live() {
    let site = Site::new();
    for (tests, signal, status) in [
        ("restarts.Before", Signal::TERM, Some(0)),
        ("restarts.AfterStop", Signal::KILL, None),
        ("restarts.AfterCrash", Signal::TERM, Some(0)),
    ] {
        let service = site.serve("--template python");
        site.python(&service, tests);
        assert_eq!(service.stop(signal), status);
    }
}

#[test]
fn sandboxes_are_found_by_name_under_a_wildcard_certificate() {
    let (site, tls) = (
        Site::new(),
        "--tls-cert cert.pem --tls-key key.pem --domain keiki.test",
    );
    site.python(&site.serve(&format!("--template python {tls}")), "names");
}

#[test]
fn a_gateway_makes_two_nodes_one_service() {
    let (sites, directory) = ([Site::new(), Site::new()], tempfile::tempdir().unwrap());
    let keys = [("ours", 1), ("theirs", 2)].map(|(tenant, number)| {
        let key = format!("e2b_{number:040}");
        std::fs::write(directory.path().join(tenant), &key).unwrap();
        key
    });
    let shared = format!("--operator ours --keys {}", directory.path().display());
    let mut gateway = sites[0].keiki(&format!("gateway --listen 127.0.0.1:0 {shared}"));
    let _nodes = [0, 1].map(|it| {
        let own = format!("--node n-{it} --template base --max-sandboxes 8");
        let node = sites[it].serve(&format!("{own} {shared} {NETWORK}"));
        gateway.arg(format!(
            "--node=n-{it}={}",
            node.url.trim_start_matches("http://")
        ));
        node
    });
    let gateway = Service::start(gateway);
    let client = sites[0].client_of(python(), &[UNITTEST, "fleet"]);
    sites[0].client_with(&gateway, client, keys);
    assert_eq!(gateway.stop(Signal::TERM), Some(0));
}

#[test]
fn an_mcp_client_has_a_sandbox_as_tools() {
    succeed(&mut Site::new().client_of(python(), &[UNITTEST, "tools"]));
}

#[test]
fn commands_in_the_manual_work_with_servers_of_their_own() {
    succeed(&mut Site::new().client_of(python(), &[UNITTEST, "manual"]));
}
