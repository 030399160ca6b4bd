//! Tokens, credential helpers, and where credentials must not go.

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use keiki_oci::Config;
use keiki_toolchain::Job;
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::fixture::{Blobs, digest, fails, logged_in, pull, push, settings};
use crate::mock::{Mock, Reply, reply};

/// `me:sesame`.
const BASIC: &str = "Basic bWU6c2VzYW1l";

fn password_for(registry: &Mock) -> Value {
    json!({"auths": {&registry.host: {"auth": &BASIC[6..]}}})
}

fn challenge(token_server: &str) -> Reply {
    let challenge = format!(r#"Bearer realm="http://{token_server}/token",service="mock""#);
    reply(401, "").header("WWW-Authenticate", challenge)
}

/// Hands out `token-0`, `token-1` and so on.
fn token_server() -> Mock {
    Mock::start(|request| {
        let key = if request.has("POST") {
            "access_token"
        } else {
            "token"
        };
        reply(
            200,
            json!({key: format!("token-{}", request.repeats)}).to_string(),
        )
    })
}

/// A registry for which each token is good for one request, and whose layer breaks off once.
fn wanting_tokens(tokens: &Mock) -> Mock {
    let (blobs, tokens) = (Blobs::with(b"layer"), tokens.host.clone());
    let used = AtomicUsize::new(0);
    Mock::start(move |request| {
        let current = format!("Bearer token-{}", used.load(Ordering::Relaxed));
        if request.header("authorization") != current {
            return challenge(&tokens);
        }
        match used.fetch_add(1, Ordering::Relaxed) {
            2 => blobs.answer(request).cut(2),
            _ => blobs.answer(request),
        }
    })
}

/// Another process writes it, since a file that this one had open may be busy when it is run.
fn install_helper(home: &Path, name: &str, script: &str) {
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
    let path = home.join(format!("docker-credential-{name}"));
    let status = Command::new("sh")
        .args(["-c", write])
        .arg(path)
        .arg(script)
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn a_token_that_expires_in_mid_pull_is_replaced() {
    let (tokens, home) = (token_server(), tempdir().unwrap());
    let registry = wanting_tokens(&tokens);
    let settings = logged_in(home.path(), password_for(&registry));
    assert_eq!(pull(&registry.image(), &settings).unwrap(), [b"layer"]);
    let asked = tokens.seen("GET /token?service=mock&scope=repository%3Aapp%3Apull");
    assert_eq!(asked.len(), 4);
    assert!(asked.iter().all(|r| r.header("authorization") == BASIC));
}

#[test]
fn a_public_image_needs_no_login_even_if_the_helper_is_missing() {
    let (tokens, home) = (token_server(), tempdir().unwrap());
    let settings = logged_in(home.path(), json!({"credsStore": "desktop.exe"}));
    let public = wanting_tokens(&tokens);
    assert_eq!(pull(&public.image(), &settings).unwrap(), [b"layer"]);
    assert_eq!(tokens.seen("")[0].header("authorization"), "");
    let private = Mock::start(move |_| challenge(&tokens.host));
    let result = pull(&private.image(), &settings);
    fails(result, "docker-credential-desktop.exe cannot be run");
}

#[test]
fn an_identity_token_is_exchanged_from_the_file_or_from_a_helper() {
    let home = tempdir().unwrap();
    let answer = r#"echo '{"Username": "<token>", "Secret": "a+b"}'"#;
    install_helper(home.path(), "cloud", answer);
    for from_file in [true, false] {
        let tokens = token_server();
        let registry = wanting_tokens(&tokens);
        let config = match from_file {
            true => json!({"auths": {&registry.host: {"auth": "bWU6", "identitytoken": "a+b"}}}),
            false => json!({"credsStore": "cloud"}),
        };
        pull(&registry.image(), &logged_in(home.path(), config)).unwrap();
        let form = String::from_utf8(tokens.seen("POST /token")[0].body.clone()).unwrap();
        assert!(form.contains("grant_type=refresh_token") && form.contains("refresh_token=a%2Bb"));
    }
}

#[test]
fn a_registrys_own_helper_is_asked_about_it_and_may_not_hang() {
    let (blobs, home) = (Blobs::with(b"layer"), tempdir().unwrap());
    let registry = Mock::start(move |request| match request.header("authorization") {
        BASIC => blobs.answer(request),
        _ => reply(401, "").header("WWW-Authenticate", "Basic realm=x"),
    });
    let host = &registry.host;
    let answer = json!({"Username": "me", "Secret": "sesame"});
    let own = format!(r#"read -r key; [ "$1 $key" = "get {host}" ] && echo '{answer}'"#);
    install_helper(home.path(), "own", &own);
    install_helper(home.path(), "locked", "echo the keyring is locked; exit 1");
    install_helper(home.path(), "stuck", "exec /bin/sleep 1000");
    let config = json!({"credsStore": "locked", "credHelpers": {host: "own"}});
    pull(&registry.image(), &logged_in(home.path(), config)).unwrap();
    let locked = logged_in(home.path(), json!({"credsStore": "locked"}));
    fails(pull(&registry.image(), &locked), "the keyring is locked");
    let mut stuck = logged_in(home.path(), json!({"credsStore": "stuck"}));
    stuck.stall = Duration::from_millis(700);
    fails(pull(&registry.image(), &stuck), "stuck failed: no answer");
    fails(
        pull(&registry.image(), &settings()),
        "log in with `docker login",
    );
}

/// A registry with a password, which sends its layer's readers and all uploads to `storage`.
fn with_storage(storage: &Mock) -> Mock {
    let (blobs, storage) = (Blobs::with(b"layer"), storage.host.clone());
    let elsewhere = format!("http://{storage}/object?signature=signed");
    Mock::start(move |request| {
        if request.header("authorization") != BASIC {
            reply(401, "").header("WWW-Authenticate", "Basic realm=x")
        } else if request.has("/moved/") && request.has(&digest(b"layer")) {
            reply(307, "").header("Location", &elsewhere)
        } else if request.has("GET /v2/") {
            reply(302, "").header("Location", format!("/moved{}", &request.line[4..]))
        } else if request.has("POST") {
            reply(202, "").header("Location", &elsewhere)
        } else if request.has("PUT") {
            reply(201, "")
        } else {
            blobs.answer(request)
        }
    })
}

#[test]
fn credentials_follow_a_redirect_only_within_the_registry() {
    let (storage, home) = (Mock::start(|_| reply(200, "layer")), tempdir().unwrap());
    let registry = with_storage(&storage);
    let settings = logged_in(home.path(), password_for(&registry));
    assert_eq!(pull(&registry.image(), &settings).unwrap(), [b"layer"]);
    let job = Job::unattended();
    push(&registry.image(), &Config::default(), &[], &settings, &job).unwrap();
    let seen = storage.seen("signature=signed");
    assert_eq!(seen.len(), 2);
    assert!(seen.iter().all(|r| r.header("authorization").is_empty()));
}

#[test]
fn a_challenge_from_another_host_is_not_answered() {
    let (tokens, home) = (token_server(), tempdir().unwrap());
    let realm = tokens.host.clone();
    let registry = with_storage(&Mock::start(move |_| challenge(&realm)));
    let settings = logged_in(home.path(), password_for(&registry));
    let message = fails(pull(&registry.image(), &settings), "401");
    assert!(tokens.seen("").is_empty());
    assert!(!message.contains("signed"));
}

#[test]
fn an_identity_token_is_not_posted_on_to_another_host() {
    let (other, home) = (token_server(), tempdir().unwrap());
    let elsewhere = format!("http://{}/token", other.host);
    let registry = wanting_tokens(&Mock::start(move |_| {
        reply(307, "").header("Location", &elsewhere)
    }));
    let config = json!({"auths": {&registry.host: {"identitytoken": "sesame"}}});
    fails(
        pull(&registry.image(), &logged_in(home.path(), config)),
        "307",
    );
    assert!(other.seen("").is_empty());
}

#[test]
fn secrets_that_a_server_repeats_stay_out_of_errors() {
    let (tokens, home) = (token_server(), tempdir().unwrap());
    let registry = Mock::start(move |request| match request.header("authorization") {
        "" => challenge(&tokens.host),
        token => reply(403, format!("bad {token}, {BASIC}, sesame")),
    });
    let settings = logged_in(home.path(), password_for(&registry));
    fails(
        pull(&registry.image(), &settings),
        "bad Bearer ***, Basic ***, ***;",
    );
}
