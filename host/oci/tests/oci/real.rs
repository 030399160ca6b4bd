//! Images from `umoci` and `skopeo`, and Debian's `docker-registry` on loopback.

use std::io::{self, BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::{env, fs, thread};

use flate2::read::GzDecoder;
use keiki_oci::{Config, Settings};
use keiki_toolchain::{Job, Progress};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::fixture::{fails, logged_in, open, pull, push, settings};

/// `me`, with the password `sesame`.
const HTPASSWD: &str = "me:$2y$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW\n";

/// A directory in which tools run, with none of the user's settings.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    /// One with the layout `layout`, whose image `v1` has the layers `one.tar` and `two.tar`.
    fn with_image() -> Self {
        let home = Self::new();
        home.sh("umoci init --layout layout; umoci new --image layout:v1
            for name in one two; do
                echo $name >$name; tar cf $name.tar $name
                umoci raw add-layer --image layout:v1 $name.tar
            done
            umoci config --image layout:v1 --config.env A=b --config.user 7:8 --config.cmd -c \
                --config.entrypoint sh --config.workingdir /w --config.label k=v");
        home
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env_clear();
        command.env("PATH", env::var_os("PATH").unwrap());
        for name in ["HOME", "XDG_RUNTIME_DIR", "TMPDIR"] {
            command.env(name, self.0.path());
        }
        command
    }

    fn sh(&self, script: &str) -> String {
        let output = self.command("sh").args(["-ec", script]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{script}: {errors}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn copy(&self, arguments: &str) {
        let flags = "--src-tls-verify=false --dest-tls-verify=false";
        self.sh(&format!(
            "skopeo --insecure-policy copy {flags} {arguments}"
        ));
    }

    fn source(&self, kind: &str, rest: &str) -> String {
        format!("{kind}:{}/{rest}", self.0.path().display())
    }

    fn tars(&self) -> [Vec<u8>; 2] {
        ["one.tar", "two.tar"].map(|name| fs::read(self.0.path().join(name)).unwrap())
    }

    /// Asserts that `name` is the image of [`Home::with_image`].
    fn check(&self, name: &str, settings: &Settings) {
        let image = open(name, settings, &Job::unattended()).unwrap();
        assert_eq!(image.config, config(), "{name}");
        let unpack = |stored: Vec<u8>| match stored[..2] {
            [0x1f, 0x8b] => {
                let mut tar = Vec::new();
                GzDecoder::new(&*stored).read_to_end(&mut tar).unwrap();
                tar
            }
            [0x28, 0xb5] => {
                fs::write(self.0.path().join("layer.zst"), stored).unwrap();
                self.sh("zstd -dc layer.zst").into_bytes()
            }
            _ => stored,
        };
        let layers = pull(name, settings).unwrap().into_iter().map(unpack);
        assert!(layers.eq(self.tars()), "{name}");
    }

    /// Starts a registry whose configuration also has `more`.
    fn registry(&self, more: Value) -> Registry {
        let storage = json!({"filesystem": {"rootdirectory": self.0.path().join("storage")}});
        let mut config = json!({"version": 0.1, "storage": storage, "http": {}});
        config
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        config["http"]["addr"] = "127.0.0.1:0".into();
        fs::write(self.0.path().join("registry.yml"), config.to_string()).unwrap();
        let mut command = self.command("docker-registry");
        command
            .args(["serve", "registry.yml"])
            .env("OTEL_TRACES_EXPORTER", "none");
        let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut registry = Registry {
            child: child.expect("docker-registry is not installed"),
            host: String::new(),
        };
        let mut log = BufReader::new(registry.child.stderr.take().unwrap());
        let address = log.by_ref().lines().map(Result::unwrap).find_map(|line| {
            eprintln!("{line}");
            let (_, rest) = line.split_once("listening on ")?;
            Some(rest.split(['"', ',']).next()?.to_owned())
        });
        registry.host = address.expect("the registry did not start");
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        registry
    }
}

struct Registry {
    child: Child,
    host: String,
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

fn config() -> Config {
    Config {
        env: vec!["A=b".into()],
        user: "7:8".into(),
        working_dir: "/w".into(),
        entrypoint: vec!["sh".into()],
        cmd: vec!["-c".into()],
        shell: Vec::new(),
        labels: [("k".into(), "v".into())].into(),
    }
}

#[test]
fn layouts_and_archives_hold_the_same_image() {
    let home = Home::with_image();
    home.copy("oci:layout:v1 oci-archive:oci.tar:v1");
    home.copy("oci:layout:v1 docker-archive:docker.tar:me/app:v1");
    home.sh("gzip -k docker.tar; tar czf dotted.tgz -C layout .");
    for (kind, rest) in [
        ("oci", "layout"),
        ("oci", "layout:v1"),
        ("oci-archive", "oci.tar:v1"),
        ("oci-archive", "dotted.tgz"),
        ("docker-archive", "docker.tar"),
        ("docker-archive", "docker.tar.gz:me/app:v1"),
    ] {
        home.check(&home.source(kind, rest), &settings());
    }
    home.sh("umoci new --image layout:v2");
    fails(pull(&home.source("oci", "layout"), &settings()), "v1, v2");
    fails(
        pull(&home.source("oci", "oci.tar"), &settings()),
        "oci-archive:",
    );
    fails(
        pull(&home.source("oci", "absent"), &settings()),
        "No such file",
    );
}

#[test]
fn a_registry_serves_oci_docker_and_zstd_images() {
    let home = Home::with_image();
    let registry = home.registry(json!({}));
    // zstd goes first, since skopeo prefers a blob that the registry has to compressing anew.
    for (repository, flags, first_byte) in [
        ("zstd", "--dest-compress-format zstd", 0x28),
        ("oci", "--preserve-digests", 0x1f),
        ("deep/docker", "--format v2s2", 0x1f),
    ] {
        let name = format!("docker://{}/{repository}", registry.host);
        home.copy(&format!(
            "{flags} --digestfile digest oci:layout:v1 {name}:v1"
        ));
        let image = open(&format!("{name}:v1"), &settings(), &Job::unattended()).unwrap();
        assert_eq!(image.digest, home.sh("cat digest"));
        let pinned = format!("{name}@{}", image.digest);
        home.check(&pinned, &settings());
        assert_eq!(pull(&pinned, &settings()).unwrap()[0][0], first_byte);
        fails(pull(&name, &settings()), "manifest unknown");
    }
}

#[test]
fn what_is_pushed_with_a_password_is_an_ordinary_image() {
    let home = Home::with_image();
    fs::write(home.0.path().join("htpasswd"), HTPASSWD).unwrap();
    let registry = home.registry(json!({"auth": {"htpasswd": {"realm": "r", "path": "htpasswd"}}}));
    let login = |password| {
        let entry = json!({"username": "me", "password": password});
        logged_in(home.0.path(), json!({"auths": {&registry.host: entry}}))
    };
    let (name, [one, two]) = (format!("{}/app:v1", registry.host), home.tars());
    let (never, steps) = (AtomicBool::new(false), Mutex::new(String::new()));
    let report = |progress: Progress| steps.lock().unwrap().push_str(progress.step);
    let job = Job::new(&never, &report);
    let push_as = |settings| push(&name, &config(), &[&one, &two], &settings, &job);
    let uploaded = || std::mem::take(&mut *steps.lock().unwrap()).contains("pushing layer");

    fails(push_as(settings()), "log in with `docker login");
    assert!(!fails(push_as(login("guess")), "is current").contains("guess"));
    let digest = push_as(login("sesame")).unwrap();
    assert!(uploaded());
    assert_eq!(push_as(login("sesame")).unwrap(), digest);
    assert!(!uploaded());

    home.check(&format!("{name}@{digest}"), &login("sesame"));
    home.copy(&format!(
        "--src-creds me:sesame docker://{name} oci:back:v1"
    ));
    let unpacked = home.sh("umoci unpack --rootless --image back:v1 bundle; cat bundle/rootfs/*");
    assert_eq!(unpacked, "one\ntwo\n");
}

#[test]
fn a_certificate_is_trusted_through_certs_d_or_not_at_all() {
    let home = Home::new();
    home.sh(
        "new='openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -x509 -subj /CN=authority -keyout ca.key -out ca.crt
        $new -subj /CN=registry -keyout tls.key -out tls.csr
        echo subjectAltName=IP:127.0.0.1 >extensions
        openssl x509 -req -in tls.csr -CA ca.crt -CAkey ca.key -extfile extensions -out tls.crt",
    );
    let tls = json!({"certificate": "tls.crt", "key": "tls.key"});
    let registry = home.registry(json!({"http": {"tls": tls}}));
    let (host, job) = (&registry.host, Job::unattended());
    let name = format!("{host}/app");
    home.sh(&format!(
        "mkdir -p certs.d/{host}; cp ca.crt certs.d/{host}"
    ));
    let trusting = Settings {
        certs_dirs: vec![home.0.path().join("certs.d")],
        ..settings()
    };
    push(&name, &config(), &[b"layer"], &trusting, &job).unwrap();
    let pulled = pull(&name, &trusting).unwrap();
    fails(pull(&name, &settings()), &format!("certs.d/{host}/ca.crt"));
    let insecure = Settings {
        insecure_registries: host.clone(),
        ..settings()
    };
    assert_eq!(pull(&name, &insecure).unwrap(), pulled);
}
