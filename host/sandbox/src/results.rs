//! What a cell shows besides its output.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

const MAX_FORMATS: usize = 64;
/// The media types that travel in base64.
const BINARY: [&str; 5] = [
    "image/png",
    "image/jpeg",
    "image/gif",
    "image/webp",
    "application/pdf",
];

/// A value, a display or an exception from a cell.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[non_exhaustive]
pub enum CellResult {
    /// The value of its last expression.
    #[non_exhaustive]
    Value {
        /// Its representations, by media type. Binary ones are in base64.
        data: BTreeMap<String, String>,
    },
    /// Something that it has displayed on the way, such as a figure.
    #[non_exhaustive]
    Display {
        /// As for a value.
        data: BTreeMap<String, String>,
    },
    /// An exception that it did not catch.
    #[non_exhaustive]
    Error {
        /// The exception's class.
        name: String,
        /// Its message.
        value: String,
        /// The traceback, which has also gone to standard error.
        traceback: String,
    },
}

impl CellResult {
    /// A value or a display as plain text.
    pub fn text(&self) -> Option<&str> {
        self.data()?.get("text/plain").map(String::as_str)
    }

    /// One representation, such as `image/png`, as the bytes of a file.
    pub fn bytes(&self, media_type: &str) -> Option<Vec<u8>> {
        let text = self.data()?.get(media_type)?;
        match BINARY.contains(&media_type) {
            true => BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok(),
            false => Some(text.clone().into()),
        }
    }

    fn data(&self) -> Option<&BTreeMap<String, String>> {
        match self {
            Self::Value { data } | Self::Display { data } => Some(data),
            Self::Error { .. } => None,
        }
    }
}

/// A result as it is read. Serde would build a tree of a tagged enum's whole line first, which for
/// a line of a guest's choosing takes forty times its size.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    r#type: String,
    #[serde(deserialize_with = "few_formats")]
    data: BTreeMap<String, String>,
    name: String,
    value: String,
    traceback: String,
}

impl Line {
    fn into_result(self) -> Option<CellResult> {
        let Self {
            data,
            name,
            value,
            traceback,
            ..
        } = self;
        match &*self.r#type {
            "value" => Some(CellResult::Value { data }),
            "display" => Some(CellResult::Display { data }),
            "error" => Some(CellResult::Error {
                name,
                value,
                traceback,
            }),
            _ => None,
        }
    }
}

fn few_formats<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    struct Formats;

    impl<'de> Visitor<'de> for Formats {
        type Value = BTreeMap<String, String>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "at most {MAX_FORMATS} formats")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Self::Value, A::Error> {
            let mut formats = BTreeMap::new();
            while let Some((media_type, text)) = input.next_entry()? {
                formats.insert(media_type, text);
                if formats.len() > MAX_FORMATS {
                    return Err(de::Error::invalid_length(formats.len(), &self));
                }
            }
            Ok(formats)
        }
    }

    input.deserialize_map(Formats)
}

/// Reads a [`Stream::Results`](crate::Stream::Results) as it comes.
#[derive(Debug, Default)]
pub struct ResultReader {
    line: Vec<u8>,
    is_skipping: bool,
    skipped: usize,
}

impl ResultReader {
    /// The most that one result may take up as JSON.
    pub const MAX_BYTES: usize = 64 << 20;

    /// Takes the stream's next bytes, and returns the results that they complete. Lines of an
    /// unknown type are passed over.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<CellResult> {
        let mut results = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            if !self.is_skipping && self.line.len() + piece.len() > Self::MAX_BYTES {
                (self.line, self.is_skipping) = (Vec::new(), true);
                self.skipped += 1;
            }
            if !self.is_skipping {
                self.line.extend(piece);
            }
            if piece.ends_with(b"\n") {
                let line = serde_json::from_slice(&std::mem::take(&mut self.line));
                results.extend(line.ok().and_then(Line::into_result));
                self.is_skipping = false;
            }
        }
        results
    }

    /// How many results were too large.
    pub fn skipped(&self) -> usize {
        self.skipped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &[u8] = b"{\"type\":\"display\",\"data\":{\"image/png\":\"AAEC\"}}\n";

    #[test]
    fn results_are_whole_however_the_stream_is_cut() {
        let stream = [LINE, b"{\"type\":\"later\"}\n", LINE].concat();
        let mut reader = ResultReader::default();
        let results = Vec::from_iter(stream.chunks(7).flat_map(|it| reader.push(it)));
        let images = Vec::from_iter(results.iter().flat_map(|it| it.bytes("image/png")));
        assert_eq!(images, [[0, 1, 2]; 2]);
    }

    #[test]
    fn a_result_that_is_too_large_is_counted_and_spoils_no_other() {
        let mut reader = ResultReader {
            line: vec![b' '; ResultReader::MAX_BYTES],
            ..ResultReader::default()
        };
        assert_eq!(reader.push(&[LINE, LINE].concat()).len(), 1);
        assert_eq!(reader.skipped(), 1);
    }
}
