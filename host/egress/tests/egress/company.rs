//! A host that reaches the world through its company's proxy.

use hyper::Method;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::mock::{Mock, answer};
use crate::rig::{Client, Rig, policy};

#[tokio::test]
async fn connections_go_through_the_proxy_with_its_login_unless_they_are_exempt() {
    let server = Mock::mirror(Some("a.test"));
    let port = server.port;
    let proxy = Mock::start(None, move |request| async move {
        let mut answer = answer("");
        if request.uri().port_u16() == Some(22) {
            *answer.status_mut() = 403.try_into().unwrap();
        } else if request.method() == Method::CONNECT {
            tokio::spawn(async move {
                let mut client = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                tokio::io::copy_bidirectional(
                    &mut client,
                    &mut TcpStream::connect(("127.0.0.1", port)).await?,
                )
                .await
            });
        }
        answer
    });
    let mut rules = policy(&["public"]);
    rules.broker("TOKEN@a.test", "real-value").unwrap();
    let rig = Rig::with_uplink(rules, |it| {
        it.through("http://me:word@proxy.test:3128", ".inside.test")
    });
    rig.serve(3128, proxy.port);

    rig.https("a.test", "h2")
        .await
        .ask("GET a.test /", &[("key", "keiki-TOKEN-stand-in")])
        .await;
    assert!(server.heard().contains("real-value") && !server.heard().contains("proxy-"));
    Client::over(rig.dial_async("b.test", 80))
        .await
        .ask("GET b.test /plain", &[])
        .await;
    let heard = proxy.heard();
    assert!(
        heard.contains("CONNECT a.test:443 ") && heard.contains("GET http://b.test/plain "),
        "{heard}"
    );
    assert_eq!(
        heard
            .matches("proxy-authorization: Basic bWU6d29yZA==")
            .count(),
        2
    );
    assert!(
        rig.dial("b.test", 22)
            .unwrap_err()
            .ends_with("it answered 403 Forbidden")
    );

    rig.world
        .0
        .lock()
        .unwrap()
        .names
        .insert("c.test", vec![[10, 0, 0, 1].into()]);
    assert!(
        rig.dial("c.test", 443)
            .unwrap_err()
            .contains("a private address")
    );
    rig.serve(443, port);
    rig.dial("x.inside.test", 443).unwrap();
    assert_eq!(proxy.connections(), 3);
}
