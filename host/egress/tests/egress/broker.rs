//! Requests that are read, and the secrets that go into them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http_body_util::BodyExt;
use http_body_util::channel::Channel;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::mock::{Mock, answer};
use crate::rig::{Client, Rig, policy};

const SECRET: &str = "real-value-0123456789";
const STAND_IN: &str = "keiki-TOKEN-stand-in";
const WITH_TOKEN: &[(&str, &str)] = &[("x-key", STAND_IN)];
const PROTOCOLS: [&str; 2] = ["http/1.1", "h2"];

fn rig(rules: &[&str], mock: &Mock) -> Rig {
    let mut policy = policy(rules);
    policy.broker("TOKEN@a.test", SECRET).unwrap();
    let rig = Rig::new(policy);
    rig.serve(443, mock.port);
    rig
}

#[tokio::test]
async fn the_server_gets_the_secret_and_its_echo_reveals_nothing() {
    for protocol in PROTOCOLS {
        let mock = Mock::start(Some("a.test"), |request| async move {
            let mut answer = answer(format!(
                "{:?}",
                Vec::from_iter(request.headers().values().map(|it| it.to_str()))
            ));
            answer
                .headers_mut()
                .insert("x-echo", request.headers()["x-key"].clone());
            answer
        });
        let (rig, login) = (rig(&[], &mock), |it| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("git:{it}")))
        });
        let headers = [
            WITH_TOKEN[0],
            ("authorization", &login(STAND_IN)),
            ("accept-encoding", "gzip"),
            ("range", "bytes=0-3"),
        ];
        let seen = rig
            .https("a.test", protocol)
            .await
            .ask("GET a.test /@a%2fb?c=%2F", &headers)
            .await;
        for words in [
            "/@a%2fb?c=%2F",
            SECRET,
            &login(SECRET),
            "accept-encoding: identity",
        ] {
            assert!(mock.heard().contains(words), "{}", mock.heard());
        }
        assert!(!mock.heard().contains("range"));
        assert!(
            seen.starts_with("200") && seen.matches(&"*".repeat(SECRET.len())).count() == 3,
            "{seen}"
        );
    }
}

#[tokio::test]
async fn no_other_server_gets_the_secret() {
    let mock = Mock::mirror(Some("a.test"));
    let rig = rig(&["GET b.test", "a.test"], &mock);
    for protocol in PROTOCOLS {
        let mut client = rig.https("a.test", protocol).await;
        for site in ["b.test", "a.test:444", "a.test.b.test"] {
            assert!(
                client
                    .ask(&format!("GET {site} /"), WITH_TOKEN)
                    .await
                    .contains("names another server")
            );
        }
        assert!(
            client
                .ask("GET a.test /", &[WITH_TOKEN[0], ("host", "b.test")])
                .await
                .starts_with("403")
        );
    }
    rig.tls("a.test", "b.test", "h2").await.unwrap_err();
    assert_eq!(mock.heard(), "");

    // An impostor, a redirect's target, and the right port without TLS.
    let (other, plain) = (Mock::mirror(Some("b.test")), Mock::mirror(None));
    rig.serve(443, other.port);
    rig.tls("a.test", "a.test", "h2").await.unwrap_err();
    assert!(
        rig.events
            .iter()
            .any(|it| it.to_string().contains("could not be verified"))
    );
    rig.https("b.test", "h2")
        .await
        .ask("GET b.test /", WITH_TOKEN)
        .await;
    rig.serve(443, plain.port);
    Client::over(rig.dial_async("a.test", 443))
        .await
        .ask("GET a.test /", WITH_TOKEN)
        .await;
    assert!(other.heard().contains(STAND_IN) && plain.heard().contains(STAND_IN));
}

#[tokio::test]
async fn an_answer_that_is_compressed_all_the_same_is_withheld() {
    let mock = Mock::start(Some("a.test"), |_| async {
        Response::builder()
            .header("content-encoding", "gzip")
            .body(answer("?").into_body())
            .unwrap()
    });
    let rig = rig(&[], &mock);
    let mut client = rig.https("a.test", "h2").await;
    assert!(
        client
            .ask("GET a.test /", WITH_TOKEN)
            .await
            .starts_with("502")
    );
    assert!(client.ask("GET a.test /", &[]).await.starts_with("200"));
}

#[tokio::test]
async fn each_request_is_judged_by_the_policy_of_its_moment() {
    let mock = Mock::mirror(Some("a.test"));
    let rig = rig(&["GET https://a.test/v1/"], &mock);
    let mut client = rig.https("a.test", "http/1.1").await;
    let refusal = "denied POST /v1/x at a.test:443: no rule admits it; --allow 'POST a.test:443/v1/x' would admit it";
    assert!(
        client
            .ask("POST a.test /v1/x?private", &[])
            .await
            .contains(refusal)
    );
    assert_eq!(rig.gate.take_denials()[0].to_string(), refusal);
    assert!(
        client
            .ask("GET a.test /v1/", &[("upgrade", "h2c")])
            .await
            .starts_with("200")
    );
    rig.set(policy(&["POST a.test:443/v1/x"]));
    assert!(
        client
            .ask("POST a.test /v1/x", WITH_TOKEN)
            .await
            .contains(STAND_IN)
    );
    assert!(client.ask("GET a.test /v1/", &[]).await.starts_with("403"));
    assert!(!mock.heard().contains("h2c"));
}

/// Each piece must come back before the next is sent.
#[tokio::test]
async fn bodies_stream_both_ways_as_they_are_sent() {
    let mock = Mock::start(Some("a.test"), |request| async {
        Response::new(
            request
                .into_body()
                .map_err(|error| unreachable!("{error}"))
                .boxed(),
        )
    });
    let rig = rig(&[], &mock);
    for protocol in PROTOCOLS {
        let ((mut sender, body), mut client) =
            (Channel::new(1), rig.https("a.test", protocol).await);
        let mut answer = client
            .send("POST a.test /", WITH_TOKEN, body.boxed())
            .await
            .into_body();
        let hidden = "*".repeat(SECRET.len()) + "\n";
        for (piece, expected) in [
            ("data: 1\n\n", "data: 1\n\n"),
            ("0000", "0000"),
            ("x real-val", "x "),
            ("ue-0123456789\n", &hidden),
        ] {
            sender.send_data(piece.into()).await.unwrap();
            assert_eq!(
                answer.frame().await.unwrap().unwrap().into_data().unwrap(),
                expected
            );
        }
        drop(sender);
        assert_eq!(answer.collect().await.unwrap().to_bytes(), "");
    }
}

#[tokio::test]
async fn a_websocket_passes_and_an_echo_across_its_frames_is_hidden() {
    let mock = Mock::start(Some("a.test"), |request: Request<Incoming>| async {
        let key = request.headers()["x-key"].as_bytes().to_vec();
        tokio::spawn(async move {
            let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let ping = [0x89, 1, socket.read_u8().await.unwrap()];
            socket
                .write_all(&[&[0x01, 9], &key[..9], &ping, &[0x80, 12], &key[9..]].concat())
                .await
                .unwrap();
            socket.shutdown().await.unwrap();
        });
        let head = Response::builder()
            .status(101)
            .header("connection", "upgrade");
        head.header("upgrade", "websocket")
            .body(answer("").into_body())
            .unwrap()
    });
    let rig = rig(&[], &mock);
    let headers = [
        WITH_TOKEN[0],
        ("connection", "upgrade"),
        ("upgrade", "WebSocket"),
        ("sec-websocket-extensions", "permessage-deflate"),
    ];
    let mut client = rig.https("a.test", "http/1.1").await;
    let response = client
        .send("GET a.test /", &headers, answer("").into_body())
        .await;
    assert_eq!(
        (
            response.status(),
            response.headers()["connection"].as_bytes()
        ),
        (StatusCode::SWITCHING_PROTOCOLS, &b"upgrade"[..])
    );
    let (mut socket, mut frames) = (
        TokioIo::new(hyper::upgrade::on(response).await.unwrap()),
        Vec::new(),
    );
    socket.write_u8(7).await.unwrap();
    socket.read_to_end(&mut frames).await.unwrap();
    assert_eq!(
        frames,
        [&[0x01, 0, 0x89, 1, 7, 0x80, 21][..], &[b'*'; 21]].concat()
    );
    assert!(!mock.heard().contains("deflate"));
}
