//! Turns a file into text, and back into the same bytes.

const UTF8_MARK: &[u8] = b"\xef\xbb\xbf";
const UTF16_MARK: u16 = 0xfeff;

pub(super) enum Encoding {
    /// One character for each byte. All syntax is ASCII, so this carries UTF-8 and Latin-1 alike.
    Bytes {
        mark: &'static [u8],
    },
    Utf16 {
        to_bytes: fn(u16) -> [u8; 2],
    },
}

impl Encoding {
    /// Fails on a NUL, which means binary data or an encoding in which secrets would go unseen.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, String)> {
        let utf16 = |to_bytes| Self::Utf16 { to_bytes };
        let (encoding, text) = match bytes {
            [0xff, 0xfe, rest @ ..] => (utf16(u16::to_le_bytes), wide(rest, u16::from_le_bytes)?),
            [0xfe, 0xff, rest @ ..] => (utf16(u16::to_be_bytes), wide(rest, u16::from_be_bytes)?),
            _ => {
                let rest = bytes.strip_prefix(UTF8_MARK);
                let mark = if rest.is_some() { UTF8_MARK } else { &[] };
                let text = rest.unwrap_or(bytes).iter().copied().map(char::from);
                (Self::Bytes { mark }, text.collect())
            }
        };
        (!text.contains('\0')).then_some((encoding, text))
    }

    pub(super) fn encode(&self, text: &str) -> Vec<u8> {
        match *self {
            Self::Bytes { mark } => {
                let bytes = text.chars().filter_map(|c| u8::try_from(c).ok());
                mark.iter().copied().chain(bytes).collect()
            }
            Self::Utf16 { to_bytes } => {
                let units = [UTF16_MARK].into_iter().chain(text.encode_utf16());
                units.flat_map(to_bytes).collect()
            }
        }
    }
}

fn wide(bytes: &[u8], from_bytes: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    let characters = char::decode_utf16(pairs.iter().copied().map(from_bytes));
    characters.map(Result::ok).collect()
}
