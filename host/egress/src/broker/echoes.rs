//! Hides a secret that a server sends back, with as many stars as it has bytes.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use memchr::memmem;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// The forms in which servers repeat a header.
pub(crate) struct Echoes {
    forms: Vec<Vec<u8>>,
    longest: usize,
}

impl Echoes {
    pub(crate) fn of<'a>(secrets: impl IntoIterator<Item = &'a str>) -> Self {
        let mut forms = Vec::from_iter(secrets.into_iter().flat_map(forms).map(String::into_bytes));
        forms.sort();
        forms.dedup();
        let longest = forms.iter().map(Vec::len).max().unwrap_or(0);
        Self { forms, longest }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.forms.is_empty()
    }

    /// Returns whether there was any.
    pub(crate) fn hide(&self, bytes: &mut [u8]) -> bool {
        let spans = |form: &Vec<u8>| {
            Vec::from_iter(memmem::find_iter(bytes, form).map(|start| start..start + form.len()))
        };
        let spans = Vec::from_iter(self.forms.iter().flat_map(spans));
        for span in &spans {
            bytes.get_mut(span.clone()).unwrap_or_default().fill(b'*');
        }
        !spans.is_empty()
    }

    pub(crate) fn hide_in_headers(&self, headers: &mut HeaderMap) {
        let is_echo = |name: &&HeaderName| {
            let mut forms = self
                .forms
                .iter()
                .filter(|it| it.len() <= name.as_str().len());
            forms.any(|form| memmem::find(name.as_ref(), &form.to_ascii_lowercase()).is_some())
        };
        for name in Vec::from_iter(headers.keys().filter(is_echo).cloned()) {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            if self.hide(&mut bytes) {
                *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static("*"));
            }
        }
    }
}

fn forms(secret: &str) -> Vec<String> {
    let json = serde_json::Value::from(secret).to_string();
    let json = json.get(1..json.len() - 1).unwrap_or(secret);
    let strict = utf8_percent_encode(secret, NON_ALPHANUMERIC).to_string();
    let usual = [("%2D", "-"), ("%2E", "."), ("%5F", "_"), ("%7E", "~")];
    let usual = (usual.iter()).fold(strict.clone(), |text, (code, plain)| {
        text.replace(code, plain)
    });
    let html = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("\"", "&quot;"),
    ];
    let mut forms = vec![
        secret.to_owned(),
        secret.to_ascii_lowercase(),
        secret.to_ascii_uppercase(),
        json.to_owned(),
        json.replace('/', "\\/"),
        (html.iter()).fold(secret.to_owned(), |text, (plain, code)| {
            text.replace(plain, code)
        }),
        usual.replace("%20", "+"),
        usual.replace("%2F", "/"),
        usual,
        strict,
    ];
    // In base64 it depends on the offset. The characters at its ends, which it shares, are left.
    for (offset, shared) in [(0, 0), (1, 2), (2, 3)] {
        let bytes = [&vec![0; offset], secret.as_bytes()].concat();
        for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
            forms.extend(
                engine
                    .encode(&bytes)
                    .get(shared..bytes.len() * 4 / 3)
                    .map(str::to_owned),
            );
        }
    }
    forms
}

/// Hides echoes in a stream, which may break anywhere.
pub(crate) struct Scrubber {
    pub(crate) echoes: Arc<Echoes>,
    held: Vec<u8>,
}

impl Scrubber {
    pub(crate) fn new(echoes: Arc<Echoes>) -> Self {
        let held = Vec::new();
        Self { echoes, held }
    }

    /// Returns what may go on. The unfinished line at the end stays, whatever it holds, so that a
    /// guest cannot test a guess by whether it is kept back.
    pub(crate) fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.held.extend(bytes);
        self.echoes.hide(&mut self.held);
        let tail = self.held.iter().rev().take(self.echoes.longest);
        self.keep(tail.take_while(|it| !it.is_ascii_control()).count())
    }

    /// For a stream that has paused: all but what may be the start of an echo.
    pub(crate) fn release(&mut self) -> Vec<u8> {
        let begins_echo = |start: &usize| {
            let tail = self.held.split_at(*start).1;
            self.echoes.forms.iter().any(|form| form.starts_with(tail))
        };
        let start = (0..self.held.len()).find(begins_echo);
        self.keep(start.map_or(0, |start| self.held.len() - start))
    }

    /// For a stream that has ended.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.keep(0)
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    fn keep(&mut self, count: usize) -> Vec<u8> {
        let kept = self.held.split_off(self.held.len() - count);
        std::mem::replace(&mut self.held, kept)
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::BASE64_STANDARD;
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "sk/Te\"st+0123456789~";

    #[test]
    fn the_usual_encodings_are_hidden() {
        let logins =
            ["", "a", "ab", "abc"].map(|user| BASE64_STANDARD.encode(format!("{user}:{SECRET}")));
        let others = [
            r#"sk\/Te\"st+0123456789~"#,
            "sk%2FTe%22st%2B0123456789~",
            "sk/Te&quot;st+0123456789~",
        ];
        for form in logins.iter().map(String::as_str).chain(others) {
            let mut bytes = form.as_bytes().to_vec();
            Echoes::of([SECRET]).hide(&mut bytes);
            assert!(
                bytes.iter().filter(|it| **it == b'*').count() >= SECRET.len(),
                "{form}"
            );
        }
    }

    #[test]
    fn a_whole_event_is_not_kept_back() {
        let mut scrubber = Scrubber::new(Echoes::of([SECRET]).into());
        assert_eq!(scrubber.push(b"data: sk\n\n"), b"data: sk\n\n");
        assert_eq!(
            (scrubber.push(b"{1} sk/"), scrubber.release()),
            (vec![], b"{1} ".into())
        );
    }

    proptest! {
        #[test]
        fn breaks_and_pauses_change_nothing(
            around in prop::collection::vec("[ -~\n]{0,40}", 1..4),
            steps in prop::collection::vec((1..30usize, any::<bool>()), 1..9),
        ) {
            let (text, mut seen) = (around.join(SECRET), Vec::new());
            let (mut scrubber, mut rest) = (Scrubber::new(Echoes::of([SECRET]).into()), text.as_bytes());
            for (length, pauses) in steps.into_iter().chain([(usize::MAX, false)]) {
                seen.extend(scrubber.push(rest.split_off(..length.min(rest.len())).unwrap()));
                if pauses {
                    seen.extend(scrubber.release());
                }
            }
            seen.extend(scrubber.finish());
            prop_assert_eq!(String::from_utf8(seen).unwrap(), around.join(&"*".repeat(SECRET.len())));
        }
    }
}
