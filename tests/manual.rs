//! The commands in the README and the manual, as their reader would run them.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::fixture::{home, own_home, repository, warm};
use crate::pages::blocks;
use crate::program::{KEIKI, summary};
use crate::project::{GIT, on_host, project};

crate::tests![the_commands_work_and_print_what_is_shown];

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

/// It is killed when it is dropped.
struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

/// Returns it with its key and its URL.
fn serve(home: &Path) -> (Service, [String; 2]) {
    let mut command = Command::new(KEIKI);
    command.args("serve --listen 127.0.0.1:0 --template python --pool 0".split(' '));
    command.env("KEIKI_HOME", home).stderr(Stdio::piped());
    let mut service = Service(command.spawn().unwrap());
    let mut lines = BufReader::new(service.0.stderr.take().unwrap()).lines();
    let mut said = |words| lines.find_map(|it| Some(it.unwrap().split_once(words)?.1.to_owned()));
    let found = ["not shown again: ", "serving at "].map(|it| said(it).unwrap());
    std::thread::spawn(move || lines.count());
    (service, found)
}

fn the_commands_work_and_print_what_is_shown() {
    warm();
    let ((_directory, own), usual) = (own_home(), home());
    symlink(usual.warm(), own.warm()).unwrap();
    let template = usual.path().join("templates/python.json");
    on_host(
        own.path(),
        &format!("mkdir templates corpus; cp {template:?} templates"),
    );
    let (_service, [key, url]) = serve(own.path());
    let programs = Path::new(KEIKI).parent().unwrap().display();
    let path = format!("{programs}:{}", std::env::var("PATH").unwrap());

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
        let mut shell = Command::new("bash");
        shell.args(["-eo", "pipefail", "-c", &block.script]);
        shell
            .current_dir(around.path().join("work"))
            .stdin(Stdio::null());
        shell.envs([
            ("PATH", &path),
            ("KEIKI_API_KEY", &key),
            ("KEIKI_URL", &url),
        ]);
        shell.envs([("KEIKI_HOME", own.path()), ("HOME", own.path())]);
        let (status, stdout, stderr) = summary(shell.env("NO_PROXY", "*").output().unwrap());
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
