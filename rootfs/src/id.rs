//! The names of layers and images. They are checked when parsed, and so are safe in a path.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Error;

/// A SHA-256.
pub(crate) type Sum = [u8; 32];

pub(crate) fn hex(sum: &Sum) -> String {
    hex::encode(sum)
}

fn parse(text: &str) -> Option<Sum> {
    let byte = |at: usize| u8::from_str_radix(text.get(2 * at..2 * at + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..size_of::<Sum>()).map(byte).collect();
    // This refuses signs, capitals and excess, so that an id has one spelling.
    Sum::try_from(bytes?).ok().filter(|sum| hex(sum) == text)
}

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String", into = "String")]
        pub struct $name(pub(crate) Sum);

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.pad(&hex(&self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(out, "{}({self})", stringify!($name))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                let wrong = || Error::bad_name(text, "an id of 64 hexadecimal digits");
                parse(text).map(Self).ok_or_else(wrong)
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self, Error> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.to_string()
            }
        }
    };
}

id! {
    /// Names a layer by its entries and their contents, however its archive was compressed.
    LayerId
}

id! {
    /// Names an image by its layers and the version of its head, which decide its every byte.
    ImageId
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_has_one_spelling() {
        let text = "0a".repeat(32);
        let id: LayerId = serde_json::from_value(text.clone().into()).unwrap();
        assert_eq!(serde_json::to_value(&id).unwrap(), text);
        let [capital, signed, path] = ["0A", "+a", "./"].map(|pair| pair.repeat(32));
        for wrong in ["", "0a", &capital, &signed, &path, &format!("{text}0")] {
            assert!(serde_json::from_value::<LayerId>(wrong.into()).is_err());
        }
    }
}
