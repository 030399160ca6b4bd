//! `keiki serve`, through E2B's own SDKs. The clients run here, and the service on KVM or in an
//! emulated host. `make test` installs the SDKs.

#![expect(clippy::unwrap_used, reason = "this is how tests fail")]

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{fs, thread};

use keiki_emulator::{Choice, Placement, choose};
use keiki_sandbox::{Build, Home, Template};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const KEIKI: &str = match option_env!("KEIKI_TESTED_PROGRAM") {
    Some(path) => path,
    None => env!("CARGO_BIN_EXE_keiki"),
};

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

/// A home with the usual one's template, and nothing else of it.
struct Site(TempDir);

/// It is killed if a test fails.
struct Service {
    process: Child,
    url: String,
}

impl Site {
    fn new() -> Self {
        let usual = Home::from_env().unwrap();
        Template::open_or_build(&usual, "python", &Build::unattended()).unwrap();
        fs::create_dir_all(usual.warm().join("python")).unwrap();
        let own = tempfile::tempdir_in(usual.path()).unwrap();
        let script = r#"mkdir warm; ln -s "$0/cache" .; cp -a "$0/templates" .; cp -al "$0/warm/python" warm"#;
        succeed(
            Command::new("sh")
                .args(["-ec", script])
                .arg(usual.path())
                .current_dir(own.path()),
        );
        Self(own)
    }

    fn keiki(&self, line: &str) -> Command {
        let mut command = Command::new(KEIKI);
        command
            .args(line.split_whitespace())
            .env("KEIKI_HOME", self.0.path())
            .current_dir(self.0.path());
        command
    }

    fn serve(&self, options: &str) -> Service {
        let host = if choose(Choice::Auto).unwrap() == Placement::Here {
            "kvm"
        } else {
            "emulated"
        };
        let mut command = self.keiki(&format!(
            "serve --host {host} --listen 127.0.0.1:0 --pool 2 {options}"
        ));
        let mut process = command
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = (BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok))
        .inspect(|it| eprintln!("{it}"));
        let url = lines.find_map(|it| Some(it.strip_prefix("keiki: serving at ")?.to_owned()));
        thread::spawn(move || lines.count());
        Service {
            process,
            url: url.unwrap(),
        }
    }

    /// Runs a client with the keys of two tenants.
    fn client(&self, service: &Service, program: PathBuf, args: &[&str]) {
        let key = |tenant| {
            succeed(&mut self.keiki(&format!("key create {tenant}")))
                .trim()
                .to_owned()
        };
        let mut command = Command::new(program);
        command
            .args(args)
            .current_dir(repository().join("tests/service"));
        command.envs([
            ("E2B_API_URL", &service.url),
            ("E2B_SANDBOX_URL", &service.url),
        ]);
        command.envs([("E2B_API_KEY", key("ours")), ("OTHER_KEY", key("theirs"))]);
        command.env("KEIKI", KEIKI).env("KEIKI_HOME", self.0.path());
        succeed(
            command
                .env(
                    "NODE_PATH",
                    repository().join("target/node-tools/node_modules"),
                )
                .env("NO_PROXY", "*"),
        );
    }

    fn python(&self, service: &Service, tests: &str) {
        self.client(
            service,
            repository().join("target/venv/bin/python"),
            &["-B", "-m", "unittest", "-v", tests],
        );
    }
}

impl Service {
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

#[test]
fn the_sdks_work_unchanged() {
    let site = Site::new();
    let service = site.serve("--max-sandboxes 6 --allow a.test --add-host a.test:127.0.0.1");
    site.python(&service, "sdk");
    site.client(&service, "node".into(), &["sdk.cjs"]);
    assert_eq!(service.stop(Signal::TERM), Some(0));
    succeed(&mut site.keiki("audit verify"));
}

#[test]
fn a_restart_loses_no_sandbox_and_a_crash_only_those_that_were_live() {
    let site = Site::new();
    let service = site.serve("");
    site.python(&service, "restarts.Before");
    assert_eq!(service.stop(Signal::TERM), Some(0));
    let service = site.serve("");
    site.python(&service, "restarts.AfterStop");
    assert_eq!(service.stop(Signal::KILL), None);
    site.python(&site.serve(""), "restarts.AfterCrash");
}
