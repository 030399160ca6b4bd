//! Servers and networks that fail.

use std::io::Read;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use keiki_oci::{Config, Error, Settings};
use keiki_toolchain::{Job, Progress};

use crate::fixture::{Blobs, digest, fails, layers, open, pattern, pull, push, settings};
use crate::mock::{Mock, Reply, Request, reply};

/// A registry with one image, whose layer is served by `answer`.
fn serving_layer(
    layer: &[u8],
    answer: impl Fn(&Request, &[u8]) -> Reply + Send + Sync + 'static,
) -> Mock {
    let (blobs, name) = (Blobs::with(layer), digest(layer));
    Mock::start(move |request| match request.has(&name) {
        true => answer(request, &blobs.0[&name]),
        false => blobs.answer(request),
    })
}

#[test]
fn passing_failures_are_retried() {
    let blobs = Blobs::with(b"layer");
    let mock = Mock::start(move |request| match request.repeats {
        0 => reply(0, ""),
        1 => reply(503, "busy"),
        2 => reply(429, "").header("Retry-After", "0"),
        3 => blobs.answer(request).cut(2),
        _ => blobs.answer(request),
    });
    assert_eq!(pull(&mock.image(), &settings()).unwrap(), [b"layer"]);
}

#[test]
fn retries_end_and_the_servers_words_stay_text() {
    let mock = Mock::start(|request| match request.has("missing") {
        true => reply(404, r#"{"errors": [{"message": "no \u001b[2Jsuch"}]}"#),
        false => reply(500, "one\ntwo".repeat(1000)),
    });
    let message = fails(pull(&mock.image(), &settings()), r"Error: one\ntwo");
    assert!(message.len() < 1000);
    assert_eq!(mock.seen("latest").len(), 5);
    let missing = format!("{}:missing", mock.image());
    fails(pull(&missing, &settings()), r"Found: no \u{1b}[2Jsuch");
    assert_eq!(mock.seen("missing").len(), 1);
}

#[test]
fn retry_after_is_capped_and_its_wait_can_be_cancelled() {
    let mock = Mock::start(|_| reply(429, "").header("Retry-After", "86400"));
    let cancel = AtomicBool::new(false);
    let report = |p: Progress| cancel.store(p.step.ends_with("again in 60s"), Ordering::Relaxed);
    let result = open(&mock.image(), &settings(), &Job::new(&cancel, &report));
    assert!(matches!(result, Err(Error::Cancelled)));
    assert_eq!(mock.seen("latest").len(), 1);
}

#[test]
fn a_layer_that_keeps_breaking_off_resumes_by_range() {
    let layer = pattern(800_000);
    let mock = serving_layer(&layer, |request, layer| {
        let Some(range) = request.header("range").strip_prefix("bytes=") else {
            return reply(200, layer).cut(100_000);
        };
        let (from, all) = (range.trim_end_matches('-').parse().unwrap(), layer.len());
        let range = format!("bytes {from}-{}/{all}", all - 1);
        reply(206, &layer[from..])
            .header("Content-Range", range)
            .cut(100_000)
    });
    let (never, last) = (AtomicBool::new(false), Mutex::default());
    let report = |p: Progress| *last.lock().unwrap() = (p.step.to_owned(), p.count);
    let job = Job::new(&never, &report);
    let image = open(&mock.image(), &settings(), &job).unwrap();
    assert!(layers(&image, &job).unwrap() == [&layer[..]]);
    assert_eq!(mock.seen(&digest(&layer)).len(), 8);
    let done = ("pulling layer 1 of 1".into(), Some((800_000, 800_000)));
    assert_eq!(*last.lock().unwrap(), done);
}

#[test]
fn a_server_without_ranges_has_the_start_skipped() {
    let layer = pattern(300_000);
    for refuses in [false, true] {
        let mock = serving_layer(&layer, move |request, layer| {
            match refuses && !request.header("range").is_empty() {
                true => reply(416, ""),
                false => reply(200, layer).cut(70_001 * (request.repeats + 1)),
            }
        });
        assert!(pull(&mock.image(), &settings()).unwrap() == [&layer[..]]);
    }
    let stuck = serving_layer(&layer, |_, layer| reply(200, layer).cut(1000));
    fails(pull(&stuck.image(), &settings()), "the connection to");
}

#[test]
fn a_silent_server_is_given_up_on_and_asked_again() {
    let mock = serving_layer(b"layer", |request, layer| match request.repeats {
        0 => reply(0, "").stall(),
        1 => reply(200, layer).cut(2).stall(),
        _ => reply(200, layer),
    });
    let settings = Settings {
        stall: Duration::from_millis(700),
        ..settings()
    };
    assert_eq!(pull(&mock.image(), &settings).unwrap(), [b"layer"]);
}

#[test]
fn cancelling_ends_the_wait_for_a_silent_server() {
    static CANCEL: AtomicBool = AtomicBool::new(false);
    let mock = serving_layer(b"layer", |_, _| {
        CANCEL.store(true, Ordering::Relaxed);
        reply(0, "").stall()
    });
    let settings = Settings {
        stall: Duration::from_secs(86_400),
        ..settings()
    };
    let job = Job::new(&CANCEL, &|_| {});
    let image = open(&mock.image(), &settings, &job).unwrap();
    assert!(matches!(layers(&image, &job), Err(Error::Cancelled)));
}

#[test]
fn a_wrong_layer_withholds_its_last_bytes_and_never_ends() {
    let mock = serving_layer(b"layer", |_, _| reply(200, "LAYER"));
    let job = Job::unattended();
    let image = open(&mock.image(), &settings(), &job).unwrap();
    let mut stream = image.read(&image.layers[0], &job).unwrap();
    let error = Error::from(stream.read_exact(&mut [0; 5]).unwrap_err());
    assert!(matches!(error, Error::Mismatch { .. }));
    assert!(stream.read(&mut [0]).is_err());
    for wrong in ["lay", "layers"] {
        let mock = serving_layer(b"layer", move |_, _| reply(200, wrong));
        fails(pull(&mock.image(), &settings()), "the promised 5 bytes");
    }
}

#[test]
fn redirects_in_a_circle_end() {
    let mock = serving_layer(b"layer", |request, _| {
        reply(302, "").header("Location", &request.line["GET ".len()..])
    });
    fails(pull(&mock.image(), &settings()), "10 redirects");
}

#[test]
fn a_proxy_and_plain_http_follow_their_settings() {
    let registry = Mock::serving(Blobs::with(b"layer"));
    let proxy = Mock::serving(Blobs::with(b"proxied"));
    // Linux delivers this to the same listener, and it is no loopback address by name.
    let distant = registry.image().replace("127.0.0.1", "0.0.0.0");
    fails(pull(&distant, &settings()), "uses plain HTTP");
    assert!(registry.seen("").is_empty());
    let mut settings = Settings {
        insecure_registries: "0.0.0.0".into(),
        http_proxy: Some(proxy.host.clone()),
        ..settings()
    };
    assert_eq!(pull(&distant, &settings).unwrap(), [b"proxied"]);
    let by_name = registry.image().replace("127.0.0.1", "localhost");
    assert_eq!(pull(&by_name, &settings).unwrap(), [b"layer"]);
    settings.no_proxy = "0.0.0.0".into();
    assert_eq!(pull(&distant, &settings).unwrap(), [b"layer"]);
}

/// A registry that has nothing, and refuses each upload `failures` times.
fn taking_uploads(failures: usize) -> Mock {
    Mock::start(move |request| match &request.line[..4] {
        "POST" => reply(202, "").header("Location", "/upload?state=1"),
        "PUT " if request.repeats < failures => reply(502, ""),
        "PUT " => reply(201, ""),
        _ => reply(404, ""),
    })
}

#[test]
fn a_failed_upload_is_sent_again_and_the_manifest_goes_last() {
    let (config, job, layer) = (Config::default(), Job::unattended(), pattern(200_000));
    let mock = taking_uploads(1);
    let pushed = push(&mock.image(), &config, &[&layer], &settings(), &job).unwrap();
    let uploads = mock.seen("PUT /upload?state=1&digest=");
    assert_eq!(uploads.len(), 4);
    assert!(
        uploads
            .iter()
            .all(|upload| upload.has(&digest(&upload.body)[7..]))
    );
    let last = mock.seen("").pop().unwrap();
    assert_eq!(last.line, "PUT /v2/app/manifests/latest");
    assert_eq!(digest(&last.body), pushed);

    let mock = taking_uploads(usize::MAX);
    fails(
        push(&mock.image(), &config, &[b"x"], &settings(), &job),
        "502",
    );
    assert!(mock.seen("manifests").is_empty());
}

#[test]
fn a_cancelled_push_uploads_nothing_more() {
    let (mock, cancel) = (taking_uploads(0), AtomicBool::new(false));
    let report = |p: Progress| cancel.store(p.step.contains("layer 2"), Ordering::Relaxed);
    let job = Job::new(&cancel, &report);
    let result = push(
        &mock.image(),
        &Config::default(),
        &[b"a", b"b"],
        &settings(),
        &job,
    );
    assert!(matches!(result, Err(Error::Cancelled)));
    assert_eq!(mock.seen("PUT").len(), 1);
}
