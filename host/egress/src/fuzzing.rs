//! The parsers of this crate, for a fuzzer.

#![expect(clippy::unwrap_used, reason = "this is how a target fails")]

use crate::broker::Echoes;
use crate::policy::host::Host;
use crate::{Policy, Rule, http};

const SECRET: &str = "a-secret-value";

/// Inputs to start from.
pub fn seeds() -> Vec<Vec<u8>> {
    let texts: [&[u8]; 6] = [
        b"GET,PUT https://*.a.test:80-90/v1/%2f",
        b"[fd00::/8]:443",
        b"0x7f.0177.1",
        b"allow = ['pip', '10.0.0.0/8:1']\nsecrets = ['A@b.test:1']\n[hosts]\nb = '::1'\n[limits]\nbytes = '1G'\nrate = 1",
        b"\x01\x05a-sec\x89\x01p\x80\x09ret-value",
        b"\x82\x7e\x00\x0ea-secret-value",
    ];
    texts.map(Vec::from).into()
}

/// Reads `bytes` as a rule, a host, a path, a policy's file and a server's WebSocket frames.
pub fn parse(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(rule) = text.parse::<Rule>() {
        assert_eq!(rule.to_string().parse::<Rule>().unwrap(), rule);
    }
    // A denial's rule must admit what was denied.
    if let Ok(host) = text.parse::<Host>() {
        let mut policy = Policy::default();
        let rule = policy.admit(&host, 1).unwrap_err().rule.unwrap();
        assert!(policy.allow(&rule).unwrap().admit(&host, 1).is_ok());
    }
    let (mut policy, host) = (Policy::default(), Host::Name("a.test".into()));
    policy.allow("PUT a.test/v1").unwrap();
    let ask = |policy: &Policy| policy.admit_request((&host, 1), ("GET", &text), false);
    let rule = ask(&policy).unwrap_err().rule.unwrap();
    assert!(ask(policy.allow(&rule).unwrap()).is_ok());

    if let Ok(policy) = Policy::parse("policy".as_ref(), bytes, |_| Ok(SECRET.into())) {
        let stored: Policy = serde_json::from_value(serde_json::json!(policy)).unwrap();
        assert_eq!(
            (stored.rules(), stored.grants()),
            (policy.rules(), policy.grants())
        );
    }

    let mut seen = Vec::new();
    let scrubbing = std::pin::pin!(http::websocket::scrub(
        bytes,
        &mut seen,
        Echoes::of([SECRET]).into()
    ));
    assert!(
        scrubbing
            .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
            .is_ready()
    );
}
