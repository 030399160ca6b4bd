//! Firecracker's API, its configuration file, and the metadata service that a guest talks to. The
//! first byte says which of them the rest is for.

use keiki_firecracker::fuzzing::{Step, read_configuration, serve_api, serve_guest};
use serde_json::json;

use crate::script::{encode, play};

/// A client's bytes, as they are.
const STREAM: u8 = 0;
/// Lines of a method, a path and a body. They are given the right Content-Length.
const CALLS: u8 = 1;
const CONFIGURATION: u8 = 2;
const METADATA: u8 = 3;

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;
const FIN: u8 = 0x01;

pub(crate) fn run(input: &[u8]) {
    match input {
        [STREAM, size, bytes @ ..] => {
            let whole = serve_api(&mut [bytes].into_iter());
            assert_eq!(serve_api(&mut bytes.chunks(usize::from(*size) + 1)), whole);
        }
        [CALLS, lines @ ..] => {
            let calls = Vec::from_iter(lines.split(|byte| *byte == b'\n').map(frame));
            serve_api(&mut calls.iter().map(Vec::as_slice));
        }
        [CONFIGURATION, text @ ..] => read_configuration(text),
        [METADATA, script @ ..] => play(script, |v2, steps| drop(serve_guest(v2, steps))),
        _ => {}
    }
}

fn frame(line: &[u8]) -> Vec<u8> {
    let mut parts = line.splitn(3, |byte| *byte == b' ');
    let [method, path, body] = [(); 3].map(|()| parts.next().unwrap_or_default());
    let head = format!(" HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len());
    [method, b" ", path, head.as_bytes(), body].concat()
}

const ROUTES: &str = r#"PUT /machine-config {"vcpu_count":2,"mem_size_mib":64,"smt":true,"huge_pages":"2M"}
PATCH /machine-config {"cpu_template":"None","track_dirty_pages":true}
PUT /boot-source {"kernel_image_path":"k","initrd_path":null,"boot_args":"ro"}
PUT /drives/a {"drive_id":"a","is_root_device":true,"path_on_host":"d","io_engine":"Async"}
PATCH /drives/a {"drive_id":"a","rate_limiter":{"ops":{"size":1,"refill_time":2}}}
PUT /pmem/a {"id":"a","path_on_host":"p","root_device":true}
PUT /network-interfaces/a {"iface_id":"a","host_dev_name":"t","guest_mac":"06:00:00:00:00:01"}
PUT /fs/a {"fs_id":"a","path_on_host":"s"}
PUT /vsock {"guest_cid":3,"uds_path":"v"}
PUT /entropy {"rate_limiter":{"bandwidth":{"size":1,"one_time_burst":3,"refill_time":2}}}
PUT /balloon {"amount_mib":1,"deflate_on_oom":true,"stats_polling_interval_s":1}
PATCH /balloon/statistics {"stats_polling_interval_s":2}
PUT /cpu-config {"kvm_capabilities":["!7"],"msr_modifiers":[{"addr":"0x10","bitmap":"0b1x_0"}]}
PUT /cpu-config {"cpuid_modifiers":[{"leaf":"1","subleaf":"0b0","flags":0,"modifiers":[{"register":"eax","bitmap":"1"}]}]}
PUT /mmds/config {"version":"V2","network_interfaces":["a"]}
PUT /logger {"level":"Info"}
PUT /actions {"action_type":"InstanceStart"}
PATCH /vm {"state":"Paused"}
PUT /snapshot/create {"snapshot_type":"Diff","snapshot_path":"s","mem_file_path":"m"}
PUT /snapshot/load {"snapshot_path":"s","mem_backend":{"backend_type":"File","backend_path":"m"}}
GET /vm/config"#;

fn visit(request: &str) -> Vec<Step> {
    let segment = |flags, payload: &str| Step::Segment {
        port: 1,
        flags,
        skew: (0, 0),
        window: 2000,
        options: Vec::new(),
        payload: payload.into(),
    };
    vec![
        Step::AskForAddress,
        segment(SYN, ""),
        Step::Listen,
        segment(ACK, request),
        Step::Listen,
        segment(ACK | FIN, ""),
        Step::Listen,
    ]
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let stream = "PUT http://a/mmds HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n\
                  {}GET / HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: identity\r\n\r\n";
    let metadata = "PUT /mmds {\"a\":{\"b\":[1]}}\nPATCH /mmds {\"a\":{\"b\":null}}\nGET /mmds";
    let configuration = json!({
        "boot-source": {"kernel_image_path": "k"},
        "machine-config": {"vcpu_count": 1, "mem_size_mib": 128},
        "drives": [{"drive_id": "a", "is_root_device": false}],
        "cpu-config": {"kvm_capabilities": ["7"]},
    });
    let mut seeds = vec![
        [&[STREAM, 4], stream.as_bytes()].concat(),
        [&[CONFIGURATION], configuration.to_string().as_bytes()].concat(),
    ];
    let calls = ROUTES.lines().chain([metadata]);
    seeds.extend(calls.map(|it| [&[CALLS], it.as_bytes()].concat()));
    for (v2, request) in [
        (false, "GET /a/b HTTP/1.1\nAccept: application/json\n\n"),
        (false, "GET /long HTTP/1.1\n\nGET /a HTTP/1.0\n\n"),
        (true, "GET /a HTTP/1.1\nX-metadata-token: AAAAAAAAAAAA\n\n"),
        (
            true,
            "PUT /latest/api/token HTTP/1.1\nX-metadata-token-ttl-seconds: 9\n\n",
        ),
    ] {
        seeds.push(encode((METADATA, v2), &visit(request)));
    }
    seeds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_requests_are_understood() {
        for line in ROUTES.lines() {
            let understood = serve_api(&mut [&frame(line.as_bytes())[..]].into_iter());
            assert_eq!(understood, [true], "{line}");
        }
        let heard = serve_guest(false, &visit("GET /a/b HTTP/1.1\n\n"));
        assert!(heard.starts_with(b"HTTP/1.1 200"));
    }
}
