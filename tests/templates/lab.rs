//! A home with nothing in it but the kernel, small images to build on, and a registry.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use keiki_sandbox::{Build, Home};
use keiki_toolchain::{Error, Tool, cache, debian, fingerprint};
use tempfile::TempDir;

use crate::fixture::{home, python};
use crate::program::{KEIKI, run};

const SCRIPT: &str = include_str!("images.sh");

/// The directory of the images. Making them is quick only outside the emulated host.
pub(crate) fn images() -> PathBuf {
    let (name, job) = (
        format!("test-images-{}", fingerprint([SCRIPT])),
        Build::unattended(),
    );
    let build = |shop: &cache::Workshop| -> Result<(), Error> {
        debian::download("busybox-static", &shop.scratch, &job)?
            .extract(&shop.scratch.join("busybox"), &job)?;
        let shell = Tool::new("sh", "dash").call().dir(&shop.scratch);
        shell
            .args(["-c", SCRIPT, "images.sh"])
            .arg(&shop.output)
            .run(&job)
    };
    cache::get_or_build(&home().cache(), &name, &job, build).unwrap()
}

pub(super) struct Lab {
    directory: TempDir,
    pub(super) home: Home,
}

impl Lab {
    pub(super) fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let home = Home::new(directory.path().join("home")).unwrap();
        let kernel = python().kernel().parent().unwrap().to_owned();
        fs::create_dir_all(home.cache()).unwrap();
        symlink(&kernel, home.cache().join(kernel.file_name().unwrap())).unwrap();
        let lab = Self { directory, home };
        fs::create_dir(lab.path("")).unwrap();
        symlink(images(), lab.path("images")).unwrap();
        lab
    }

    /// In the directory where keiki runs.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join("work").join(name)
    }

    pub(super) fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// keiki with the words of `line`.
    pub(super) fn keiki(&self, line: &str) -> Command {
        let mut command = Command::new(KEIKI);
        command
            .args(line.split(' '))
            .current_dir(self.path(""))
            .stdin(Stdio::null());
        command
            .env("KEIKI_HOME", self.home.path())
            .env("DOCKER_CONFIG", self.path("docker"));
        command
    }

    pub(super) fn count(&self, directory: &str) -> usize {
        fs::read_dir(self.home.path().join(directory))
            .into_iter()
            .flatten()
            .count()
    }
}

/// The output and the errors of a command that must succeed.
#[track_caller]
pub(super) fn succeed(command: &mut Command) -> (String, String) {
    let (status, stdout, stderr) = run(command);
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    (stdout, stderr)
}

/// Debian's `docker-registry`, on loopback.
pub(super) struct Registry {
    process: Child,
    pub(super) address: String,
}

impl Registry {
    pub(super) fn start(lab: &Lab) -> Self {
        let config = serde_json::json!({
            "version": "0.1",
            "log": {"accesslog": {"disabled": true}},
            "storage": {"inmemory": {}},
            "http": {"addr": "127.0.0.1:0"},
        });
        lab.write("registry.yml", &config.to_string());
        let mut command = Command::new("docker-registry");
        command.arg("serve").arg(lab.path("registry.yml"));
        let mut process = command
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap())
            .lines()
            .map_while(Result::ok);
        let address = log.find_map(|it| {
            Some(
                it.split_once("listening on ")?
                    .1
                    .split('"')
                    .next()?
                    .to_owned(),
            )
        });
        std::thread::spawn(move || log.count());
        Self {
            process,
            address: address.unwrap(),
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
