//! `keiki-vmm`'s and `keiki-jailer`'s command lines and the API, as far as they need no guest.

#![expect(clippy::unwrap_used, reason = "this is how tests fail")]

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

const VMM: &str = env!("CARGO_BIN_EXE_keiki-vmm");
const JAILER: &str = env!("CARGO_BIN_EXE_keiki-jailer");

/// The status, and all that was printed.
fn run(program: &str, args: &str, files: &[(&str, &[u8])]) -> (Option<i32>, String) {
    let directory = tempfile::tempdir().unwrap();
    files
        .iter()
        .for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());
    let output = Command::new(program)
        .args(args.split(' '))
        .current_dir(&directory)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

struct Api(Child, TempDir);

impl Api {
    fn start() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new(VMM);
        command
            .args(["--api-sock", "api"])
            .current_dir(&directory)
            .stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut log = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("listening")));
        Self(child, directory)
    }

    fn connect(&self) -> UnixStream {
        UnixStream::connect(self.1.path().join("api")).unwrap()
    }

    fn exchange(&self, text: &str) -> String {
        let mut stream = self.connect();
        stream.write_all(text.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        std::io::read_to_string(stream).unwrap()
    }

    fn call(&self, call: &str, body: &str) -> String {
        self.exchange(&format!(
            "{call} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        ))
    }
}

impl Drop for Api {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn versions_have_the_form_that_clients_parse() {
    assert!(
        run(VMM, "--version", &[])
            .1
            .starts_with("Firecracker v1.16.1\n")
    );
    assert!(
        run(JAILER, "--version", &[])
            .1
            .starts_with("Jailer v1.16.1\n")
    );
    assert_eq!(
        run(VMM, "--snapshot-version", &[]),
        (Some(0), "v1.0.0\n".into())
    );
    assert_eq!(
        run(
            VMM,
            "--describe-snapshot state",
            &[("state", b"keikivmm\x02\0\0\0")]
        )
        .1,
        "v2.0.0\n"
    );
}

#[test]
fn each_mistake_has_its_exit_code_and_its_reason() {
    let utf16 = Vec::from_iter("\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes));
    let files: [(&str, &[u8]); 3] = [
        ("empty", b"{}"),
        ("cut", b"{\n\"drives\": ["),
        ("wide", &utf16),
    ];
    for (args, code, reason) in [
        ("--other", 153, "--other"),
        ("--no-api", 153, "--config-file"),
        ("--id a_b", 153, "hyphens"),
        (
            "--no-seccomp --seccomp-filter empty",
            153,
            "cannot be used with",
        ),
        ("--level Loud", 152, "no log level"),
        ("--api-sock empty", 1, "already in use"),
        ("--no-api --config-file empty", 1, "needs a boot-source"),
        ("--no-api --config-file cut", 1, "line 2"),
        ("--no-api --config-file wide", 1, "UTF-16"),
        (
            "--api-sock api --metadata empty --mmds-size-limit 1",
            1,
            "--mmds-size-limit is 1",
        ),
        ("--api-sock api --seccomp-filter cut", 1, "seccompiler-bin"),
    ] {
        let (status, said) = run(VMM, args, &files);
        assert!(
            status == Some(code) && said.contains(reason),
            "{args}: {status:?} {said}"
        );
    }
    for (args, reason) in [
        ("--cgroup ../x.y=1", "CONTROLLER.FILE"),
        ("--parent-cgroup a/../..", "relative"),
        ("--resource-limit cpu=1", "fsize"),
    ] {
        let (status, said) = run(
            JAILER,
            &format!("--id a --exec-file x --uid 1 --gid 1 {args}"),
            &[],
        );
        assert!(status == Some(1) && said.contains(reason), "{said}");
    }
}

#[test]
fn a_custom_filter_is_installed_and_its_violation_is_named() {
    // Load the call's number; trap `ppoll`, with which the API's thread waits; allow the rest.
    let no_polling = vec![
        0x20,
        0x15 | 1 << 24 | (libc::SYS_ppoll as u64) << 32,
        6 | 0x0003_0000 << 32,
        6 | 0x7fff_0000 << 32,
    ];
    let filters = BTreeMap::from([
        ("API", no_polling),
        ("vmm", Vec::new()),
        ("vcpu", Vec::new()),
    ]);
    let (status, said) = run(
        VMM,
        "--api-sock api --seccomp-filter filter",
        &[("filter", &bitcode::serialize(&filters).unwrap())],
    );
    assert_eq!(status, Some(148), "{said}");
}

#[test]
fn a_bad_request_gets_a_400_and_changes_nothing() {
    let api = Api::start();
    let before = api.call("GET /vm/config", "");
    let (huge, deep) = (format!("\"{}\"", "x".repeat(4 << 20)), "[".repeat(50_000));
    for (call, body, reason) in [
        (
            "PUT /machine-config",
            "{\"vcpu_count\": 2,",
            "EOF while parsing",
        ),
        (
            "PUT /machine-config",
            r#"{"vcpu_count": 2, "mem_size_mib": 64, "cores": 1}"#,
            "unknown field `cores`",
        ),
        (
            "PUT /machine-config",
            r#"{"vcpu_count": 2, "mem_size_mib": 64, "cpu_template": "T2"}"#,
            "static CPU templates",
        ),
        ("PUT /mmds", &huge, "limit is 51200"),
        ("PUT /mmds", &deep, "recursion limit"),
        ("PATCH /vm", r#"{"state": "Paused"}"#, "only after"),
        (
            "PUT /drives/a",
            r#"{"drive_id": "a", "is_root_device": false, "socket": "s"}"#,
            "vhost-user",
        ),
        (
            "PUT /drives/a",
            r#"{"drive_id": "a", "is_root_device": false, "path_on_host": "."}"#,
            "neither a file",
        ),
        (
            "PUT /balloon",
            r#"{"amount_mib": 1, "deflate_on_oom": true, "free_page_hinting": true}"#,
            "hinting",
        ),
        (
            "PUT /fs/a",
            r#"{"fs_id": "a", "path_on_host": "absent"}"#,
            "absent",
        ),
        ("PUT /hotplug/memory", "{}", "memory hot-plug"),
        ("DELETE /drives/a", "", "PCI"),
    ] {
        let answer = api.call(call, body);
        assert!(
            answer.starts_with("HTTP/1.1 400")
                && answer.contains("{\"fault_message\":")
                && answer.contains(reason),
            "{answer}"
        );
    }
    assert_eq!(api.call("GET /vm/config", ""), before);
}

#[test]
fn a_slow_client_holds_up_no_other_and_requests_can_be_pipelined() {
    let api = Api::start();
    let mut slow = api.connect();
    slow.write_all(b"PUT /mmds HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 7\r\n\r\n")
        .unwrap();
    let mut status = [0; 25];
    slow.read_exact(&mut status).unwrap();
    assert!(status.starts_with(b"HTTP/1.1 100"));
    assert_eq!(
        api.exchange(&"GET /version HTTP/1.1\r\n\r\n".repeat(300))
            .matches("firecracker_version")
            .count(),
        300
    );

    slow.write_all(b"{\"a\":1}").unwrap();
    slow.read_exact(&mut status).unwrap();
    assert!(
        status.starts_with(b"HTTP/1.1 204") && api.call("GET /mmds", "").ends_with("{\"a\":1}")
    );
}
