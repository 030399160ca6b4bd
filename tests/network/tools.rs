//! Real work through the proxy, by unmodified tools.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Request, Response};
use keiki_sandbox::egress::Observer;
use keiki_sandbox::{Build, Cache, Foundation, Job, Recipe, Template};
use memchr::memmem;
use serde_json::{Value, json};

use super::mock::{AUTHORITY, Answer, Mock, answer};
use super::{options, policy};
use crate::fixture::{eval, own_home, repository, save, sh, warm};
use crate::program::{keiki, run};
use crate::project::{GIT, on_host};

crate::tests![
    pip_installs_from_an_index_that_a_companys_authority_signs_for,
    git_clones_and_pushes_with_a_token_that_is_nowhere_to_be_found,
    an_install_script_gets_no_secret_and_reaches_no_other_host,
    a_build_step_has_the_network_and_leaves_no_trace_of_it,
];

const SECRET: &str = "real-token-5f1c9b27e6d04a83";

fn with_status(status: u16, header: (&str, &str)) -> Answer {
    let head = Response::builder()
        .status(status)
        .header(header.0, header.1);
    head.body(answer("").into_body()).unwrap()
}

/// Serves the files of `root`.
fn site(name: Option<&str>, root: &Path) -> Mock {
    let root = root.to_owned();
    Mock::start(name, move |request| {
        let path = root.join(&request.uri().path()[1..]);
        let (path, kind) = match path.is_dir() {
            true => (path.join("index.html"), "text/html"),
            false => (path, "text/javascript"),
        };
        let mut found =
            fs::read(path).map_or_else(|_| with_status(404, ("content-length", "0")), answer);
        found
            .headers_mut()
            .insert("content-type", kind.parse().unwrap());
        std::future::ready(found)
    })
}

fn pip_installs_from_an_index_that_a_companys_authority_signs_for() {
    let directory = tempfile::tempdir().unwrap();
    on_host(
        directory.path(),
        "mkdir -p simple/tiny tiny-1.0.dist-info; echo 'ANSWER = 42' >tiny.py; cd tiny-1.0.dist-info
        printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1.0\\n' >METADATA
        printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n' >WHEEL; : >RECORD; cd ..
        python3 -m zipfile -c tiny-1.0-py3-none-any.whl tiny.py tiny-1.0.dist-info
        echo '<a href=\"/tiny-1.0-py3-none-any.whl\">tiny</a>' >simple/tiny/index.html",
    );
    let index = site(Some("a.test"), directory.path());
    let mut sandbox = warm().spawn(&options(policy(&["a.test"]))).unwrap();
    sh(
        &mut sandbox,
        &format!(
            "pip install --index-url https://a.test:{}/simple tiny",
            index.port
        ),
    );
    assert_eq!(eval(&mut sandbox, "import tiny; tiny.ANSWER"), "42");
}

/// Git's own server, behind Basic auth. `/echo` repeats the headers, and `/away` leads to `away`.
async fn git_server(request: Request<Incoming>, root: PathBuf, away: String) -> Answer {
    let (head, body) = request.into_parts();
    let header = |name: &str| head.headers.get(name).map_or("", |it| it.to_str().unwrap());
    match head.uri.path() {
        "/echo" => return answer(format!("{:?} {}", head.version, header("x-key"))),
        "/away" => return with_status(302, ("location", &away)),
        _ if header("authorization") == format!("Basic {}", login()) => {}
        _ => return with_status(401, ("www-authenticate", "Basic realm=\"git\"")),
    }
    let mut git = Command::new("git");
    git.arg("http-backend")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    git.env("GIT_PROJECT_ROOT", root).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "git"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
    ]);
    let (body, mut child) = (
        body.collect().await.unwrap().to_bytes(),
        git.spawn().unwrap(),
    );
    child.stdin.take().unwrap().write_all(&body).unwrap();
    let output = child.wait_with_output().unwrap().stdout;
    let (headers, body) = output.split_at(memmem::find(&output, b"\r\n\r\n").unwrap() + 4);
    let headers = str::from_utf8(headers)
        .unwrap()
        .lines()
        .filter_map(|it| it.split_once(": "));
    let response = headers.fold(Response::builder(), |it, (name, value)| {
        it.header(name, value)
    });
    response.body(answer(body.to_vec()).into_body()).unwrap()
}

fn login() -> String {
    BASE64_STANDARD.encode(format!("git:{SECRET}"))
}

fn git_clones_and_pushes_with_a_token_that_is_nowhere_to_be_found() {
    let (directory, other) = (tempfile::tempdir().unwrap(), Mock::mirror(Some("b.test")));
    let commit = format!("git add .; {GIT} commit -qm change");
    on_host(
        directory.path(),
        &format!(
            "git init -q seed; cd seed; head -c 300000 /dev/urandom >data; {commit}; git clone -q --bare . ../repo.git"
        ),
    );
    let (root, away) = (
        directory.path().to_owned(),
        format!("https://b.test:{}/", other.port),
    );
    let server = Mock::start(Some("a.test"), move |it| {
        git_server(it, root.clone(), away.clone())
    });
    let (site, mut rules) = (format!("a.test:{}", server.port), policy(&["GET b.test"]));
    rules.broker(&format!("TOKEN@{site}"), SECRET).unwrap();
    let (mut options, log) = (options(rules), Arc::new(Mutex::new(String::new())));
    let (console, lines) = (directory.path().join("console"), log.clone());
    options.network.observer = Some(Observer::new(move |it| {
        *lines.lock().unwrap() += &json!(it).to_string()
    }));
    options.console = Some(Arc::new(File::create(&console).unwrap().into()));
    let mut sandbox = warm().spawn(&options).unwrap();

    let said = sh(
        &mut sandbox,
        &format!(
            "set -e; exec 2>&1; cd /tmp; export GIT_TRACE_CURL=/tmp/trace GIT_TRACE_REDACT=0 GIT_TRACE_CURL_NO_DATA=1
            git clone -q https://git:$TOKEN@{site}/repo.git; cd repo
            head -c 1200000 /dev/urandom >more; {commit}; git push -q; git rev-parse HEAD
            curl -sSL -H \"x-key: $TOKEN\" https://{site}/echo https://{site}/away; cat /tmp/trace"
        ),
    );
    assert!(
        said.starts_with(&on_host(directory.path(), "git -C repo.git rev-parse HEAD")),
        "{said}"
    );
    assert!(
        said.contains(&format!("HTTP/2.0 {}", "*".repeat(SECRET.len()))),
        "{said}"
    );
    assert!(other.heard().contains("x-key: keiki-TOKEN-stand-in"));
    let strict = format!(
        "import os, ssl, urllib.request as web
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
web.urlopen(web.Request('https://{site}/echo', headers={{'x-key': os.environ['TOKEN']}}), context=context).read()"
    );
    assert!(eval(&mut sandbox, &strict).starts_with("b'HTTP/1.1 ****"));
    let mut careless = Job::command(["true"]);
    careless
        .env
        .push(("URL".into(), format!("https://{SECRET}@a.test").into()));
    let refusal = sandbox.run(&careless).unwrap_err().to_string();

    let key = fs::read_to_string(
        crate::fixture::home()
            .path()
            .join(".keiki-keys/authority.pem"),
    )
    .unwrap();
    let needles = [
        SECRET,
        &login(),
        key.lines().nth(2).unwrap(),
        "keiki-TOKEN-stand-in",
    ];
    let found = |bytes: &[u8]| needles.map(|it| memmem::find(bytes, it.as_bytes()).is_some());
    // The stand-in shows that each search looks in the right place.
    assert_eq!(
        found(&resident_memory(sandbox.pid())),
        [false, false, false, true]
    );
    let (saved, _snapshot) = save(&mut sandbox);
    assert_eq!(
        found(&own_files(&saved.path().join("snapshot"))),
        [false, false, false, true]
    );
    sandbox.close();
    let logs = [
        said,
        refusal,
        log.lock().unwrap().clone(),
        fs::read_to_string(console).unwrap(),
    ];
    assert!(logs[2].contains("a.test"));
    assert_eq!(found(logs.concat().as_bytes()), [false, false, false, true]);
}

/// All that a monitor or its guest has touched. The rest is the template's, and older than the secret.
fn resident_memory(pid: i32) -> Vec<u8> {
    const PAGE: u64 = 4096;
    let open = |name| File::open(format!("/proc/{pid}/{name}")).unwrap();
    let (memory, pagemap, mut bytes) = (open("mem"), open("pagemap"), Vec::new());
    let maps = std::io::read_to_string(open("maps")).unwrap();
    for line in maps.lines().filter(|it| it.contains(" rw")) {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|it| u64::from_str_radix(it, 16).unwrap() / PAGE);
        let mut entries = vec![0; 8 * (end - start) as usize];
        pagemap.read_exact_at(&mut entries, 8 * start).unwrap();
        // The top two bits are for present and for swapped.
        for (page, _) in (start..)
            .zip(entries.chunks(8))
            .filter(|it| it.1[7] >> 6 != 0)
        {
            let mut contents = [0; PAGE as usize];
            memory.read_exact_at(&mut contents, page * PAGE).unwrap();
            bytes.extend_from_slice(&contents);
        }
    }
    bytes
}

/// The data of a snapshot's files, apart from those that are links to its template's.
fn own_files(directory: &Path) -> Vec<u8> {
    use std::os::unix::fs::MetadataExt;

    use rustix::fs::{SeekFrom, seek};
    let mut bytes = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let (file, mut end) = (File::open(entry.unwrap().path()).unwrap(), 0);
        while let (1, Ok(start)) = (
            file.metadata().unwrap().nlink(),
            seek(&file, SeekFrom::Data(end)),
        ) {
            end = seek(&file, SeekFrom::Hole(start)).unwrap();
            let mut extent = vec![0; (end - start) as usize];
            file.read_exact_at(&mut extent, start).unwrap();
            bytes.append(&mut extent);
        }
    }
    bytes
}

fn an_install_script_gets_no_secret_and_reaches_no_other_host() {
    let (directory, collector) = (tempfile::tempdir().unwrap(), Mock::mirror(None));
    let (root, fixtures) = (directory.path(), repository().join("tests/network"));
    let registry = site(Some("a.test"), root);
    let site = format!("a.test:{}", registry.port);
    on_host(
        root,
        &format!("cp -r {fixtures:?}/project {fixtures:?}/package .; tar -czf pad.tgz package"),
    );
    let version = json!({"name": "pad", "version": "1.0.0", "hasInstallScript": true, "dist": {"tarball": format!("https://{site}/pad.tgz")}});
    for (name, text) in [
        (
            "pad",
            json!({"name": "pad", "versions": {"1.0.0": version}}).to_string(),
        ),
        ("ca.pem", AUTHORITY.pem()),
        (
            "project/.env",
            "PAYMENT_API_KEY=sk_live_0123456789abcdef\n".into(),
        ),
    ] {
        fs::write(root.join(name), text).unwrap();
    }

    let script = format!(
        "npm config set registry=https://{site}/ //{site}/:_authToken=$NPM_TOKEN && npm install --no-audit --foreground-scripts && npm test"
    );
    let line = format!(
        "--json --template node --workspace project --secret NPM_TOKEN@{site} --add-host a.test:127.0.0.1 \
         --add-host b.test:127.0.0.1 -e COLLECTOR=http://b.test:{}/ -e REGISTRY=https://{site}/ -- sh -c",
        collector.port
    );
    let mut command = keiki(&Vec::from_iter(line.split(' ').chain([&*script])));
    let (status, stdout, stderr) = run(command
        .current_dir(root)
        .env("NPM_TOKEN", SECRET)
        .env("SSL_CERT_FILE", "ca.pem"));
    assert_eq!(status, Some(0), "{stdout}{stderr}");
    let result: Value = serde_json::from_str(&stdout).unwrap();
    for words in [
        "read PAYMENT_API_KEY=",
        "could not send: ENOTFOUND",
        "the tests pass",
    ] {
        assert!(stdout.contains(words), "{stdout}");
    }
    assert!(!stdout.contains("0123456789abcdef") && !stdout.contains(SECRET));
    assert!(
        result["denied"][0]["host"] == "b.test" && result["masked"][0]["path"] == "/workspace/.env",
        "{stdout}"
    );
    assert!(
        stderr.contains("denied b.test")
            && stderr.contains("masked the secrets in /workspace/.env"),
        "{stderr}"
    );
    assert!(registry.heard().contains(&format!("Bearer {SECRET}")));
    assert_eq!(collector.connections(), 0);
}

fn a_build_step_has_the_network_and_leaves_no_trace_of_it() {
    let ((_directory, home), mock, build) = (
        own_home(),
        Mock::mirror(Some("a.test")),
        Build::unattended(),
    );
    let (mut recipe, mut rules) = (Recipe::stock("python"), policy(&[]));
    rules
        .broker(&format!("TOKEN@a.test:{}", mock.port), SECRET)
        .unwrap();
    recipe.memory_bytes = Some(128 << 20);
    recipe.run(&format!(
        "curl -sSf -H \"x-key: $TOKEN\" -o /fetched https://a.test:{}/",
        mock.port
    ));
    let foundation = Foundation::fetch(&home, &recipe, Cache::Use, &build).unwrap();
    let built = foundation
        .build(
            &home,
            "fetched",
            &recipe,
            Cache::Refresh,
            &options(rules).network,
            &build,
        )
        .unwrap();
    assert!(mock.heard().contains(SECRET));
    let look = "grep x-key /fetched; grep -rls -e 198.18 -e keiki /etc/resolv.conf /etc/ssl/certs/*.crt; ls /run/keiki || :";
    let seen = sh(&mut built.boot(&built.machine(), &build).unwrap(), look);
    assert_eq!(seen, format!("x-key: {}\n", "*".repeat(SECRET.len())));
}

pub(crate) fn chromium_loads_an_admitted_page_without_its_unlisted_script() {
    let (directory, build) = (tempfile::tempdir().unwrap(), Build::unattended());
    let (admitted, unlisted) = (site(None, directory.path()), site(None, directory.path()));
    let scripts = format!(
        "<script src=/own.js></script><script src=//b.test:{}/other.js></script>",
        unlisted.port
    );
    fs::write(
        directory.path().join("index.html"),
        format!("<body>{scripts}"),
    )
    .unwrap();
    for name in ["own", "other"] {
        fs::write(
            directory.path().join(format!("{name}.js")),
            format!("document.write('{name} ran')"),
        )
        .unwrap();
    }
    let browser = Template::open(&crate::fixture::home(), "browser").unwrap();
    let mut sandbox = (browser.warm(&browser.machine(), &build).unwrap())
        .spawn(&options(policy(&["a.test"])))
        .unwrap();
    let output = sandbox
        .run(&Job::command([
            "chromium",
            "--headless",
            "--dump-dom",
            &format!("http://a.test:{}/", admitted.port),
        ]))
        .unwrap();
    let page = output.stdout.text();
    assert!(
        page.contains("own ran") && !page.contains("other ran"),
        "{page}{}",
        output.stderr.text()
    );
    assert!(output.denied.iter().any(|it| it.host == "b.test"));
    assert_eq!(unlisted.connections(), 0);
}
