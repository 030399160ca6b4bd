//! The commands in the README and the manual, as their reader would run them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::fixture::{home, own_home, repository, warm};
use crate::pages::{block, blocks};
use crate::program::{KEIKI, run, summary};
use crate::project::{GIT, on_host, project};

crate::tests![
    the_commands_work_and_print_what_is_shown,
    the_shell_has_a_terminal_and_the_workspace,
    the_web_server_answers_at_its_published_port,
    the_gateway_serves_from_the_nodes_that_it_is_given,
];

/// What the pages take their reader to have.
const FILES: [(&str, &str); 7] = [
    ("app/main.py", "print('hello')\n"),
    ("data.csv", "b\na\n"),
    ("fix.py", "open('data.csv', 'a').write('c\\n')\n"),
    ("index.html", "hello\n"),
    ("README.md", "teh end\n"),
    ("sales.csv", "region,amount\neast,1\n"),
    ("train.py", "import os\nos.listdir('/data')\n"),
];

/// Makes a service start at once, with the one template that a reader's home has.
const QUICKLY: &str = "--template python --pool 0";

/// Someone who has installed keiki, and run it once.
struct Reader {
    home: TempDir,
}

impl Reader {
    fn new() -> Self {
        warm();
        let ((directory, own), usual) = (own_home(), home());
        symlink(usual.warm(), own.warm()).unwrap();
        let template = usual.path().join("templates/python.json");
        on_host(
            own.path(),
            &format!("mkdir templates corpus; cp {template:?} templates"),
        );
        Self { home: directory }
    }

    fn shell(&self, script: &str) -> Command {
        let programs = Path::new(KEIKI).parent().unwrap().display();
        let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", script]);
        shell.envs([("PATH", &*path), ("NO_PROXY", "*")]);
        shell.envs(["KEIKI_HOME", "HOME"].map(|it| (it, self.home.path())));
        shell.current_dir(&self.home).stdin(Stdio::null());
        shell
    }

    /// Starts a command that does not end, and waits for its notice that has `words`.
    fn start(&self, line: &str, words: &str) -> Server {
        let mut shell = self.shell(&format!("exec {line}"));
        let mut server = Server {
            process: shell.stderr(Stdio::piped()).spawn().unwrap(),
            said: String::new(),
        };
        let mut notices = BufReader::new(server.process.stderr.take().unwrap());
        while !server.said.contains(words) {
            let length = notices.read_line(&mut server.said).unwrap();
            assert_ne!(length, 0, "{line}: {}", server.said);
        }
        std::thread::spawn(move || notices.lines().count());
        server
    }
}

/// It is killed when it is dropped.
struct Server {
    process: Child,
    said: String,
}

impl Server {
    fn word_after(&self, words: &str) -> &str {
        let (_, rest) = self.said.split_once(words).unwrap();
        rest.split_whitespace().next().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn the_commands_work_and_print_what_is_shown() {
    let (reader, serve) = (Reader::new(), block("docs/service.md", "keiki serve"));
    let line = format!("{} --listen 127.0.0.1:0 {QUICKLY}", serve.script);
    let service = reader.start(&line, "serving at ");
    let [key, url] = ["not shown again: ", "serving at "].map(|it| service.word_after(it));
    let (_, help, _) = run(&mut reader.shell("keiki serve --help"));
    assert!(help.contains("[default: 127.0.0.1:7483]"), "{help}");
    let said = (service.said.replace(key, "e2b_...")).replace(url, "http://127.0.0.1:7483");
    for shown in serve.output.unwrap().lines() {
        assert!(said.lines().any(|it| it == shown), "{said}");
    }

    let runnable = Vec::from_iter(blocks().into_iter().filter(|it| it.can_run));
    assert!(runnable.len() > 10);
    for block in runnable {
        let (around, files) = (project(&[]), project(&FILES));
        let examples = repository().join("examples");
        let prepare = format!(
            "cp -r {:?} work; cd work; cp -r {examples:?} .; {GIT} init -q",
            files.path()
        );
        on_host(around.path(), &prepare);
        let mut shell = reader.shell(&block.script);
        shell.envs([("KEIKI_API_KEY", key), ("KEIKI_URL", url)]);
        let (status, stdout, stderr) = run(shell.current_dir(around.path().join("work")));
        let is_right = match &block.output {
            Some(shown) => format!("{stdout}{stderr}").trim_end() == shown,
            None => status == Some(0),
        };
        assert!(
            is_right,
            "{}:\n{}\n{stdout}{stderr}",
            block.page, block.script
        );
    }
}

fn the_shell_has_a_terminal_and_the_workspace() {
    let (reader, files) = (Reader::new(), project(&FILES));
    let mut shell = reader.shell(&block("docs/processes.md", "run -t").script);
    shell.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = shell.current_dir(&files).spawn().unwrap();
    let keys = b"test -t 0 && cat README.md; exit\n";
    child.stdin.take().unwrap().write_all(keys).unwrap();
    let (status, screen, _) = summary(child.wait_with_output().unwrap());
    assert!(status == Some(0) && screen.contains("teh end"), "{screen}");
}

fn the_web_server_answers_at_its_published_port() {
    let (reader, line) = (Reader::new(), block("docs/processes.md", "run -p").script);
    let server = reader.start(&line.replace("8080:", "0:"), "forwarding ");
    // The port is published before the guest's server listens.
    let fetch = format!(
        "curl -sS --retry 300 --retry-delay 1 --retry-all-errors http://{}",
        server.word_after("forwarding ")
    );
    let (_, page, stderr) = run(&mut reader.shell(&fetch));
    assert!(page.contains("Directory listing"), "{page}{stderr}");
}

fn the_gateway_serves_from_the_nodes_that_it_is_given() {
    let script = block("docs/kubernetes.md", "keiki gateway").script;
    let (serve, gateway) = script.split_once('\n').unwrap();
    let (serve, _comment) = serve.split_once('#').unwrap();
    let (key, hosts) = (format!("e2b_{:040}", 1), [(); 2].map(|()| Reader::new()));
    let nodes = [("a", &hosts[0]), ("b", &hosts[1])].map(|(name, host)| {
        on_host(
            host.home.path(),
            &format!("mkdir keys; echo {key} >keys/default"),
        );
        let line = (serve.replace("--node a", &format!("--node {name}")))
            .replace("10.0.0.1:7483", "127.0.0.1:0");
        host.start(&format!("{line} {QUICKLY}"), "serving at ")
    });
    let [a, b] = nodes
        .each_ref()
        .map(|it| it.word_after("serving at http://"));
    let line = (gateway.replace("10.0.0.1:7483", a)).replace("10.0.0.2:7483", b);
    assert!(line.contains(a) && line.contains(b), "{line}");
    let gateway = hosts[0].start(&format!("{line} --listen 127.0.0.1:0"), "serving at ");

    let ask = block("docs/api.md", "curl");
    let mut shell = hosts[0].shell(&ask.script);
    let url = gateway.word_after("serving at ");
    let (_, stdout, stderr) = run(shell.envs([("KEIKI_API_KEY", &*key), ("KEIKI_URL", url)]));
    assert_eq!(stdout.trim_end(), ask.output.unwrap(), "{stderr}");
}
