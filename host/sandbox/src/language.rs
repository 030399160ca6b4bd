//! The languages of code, and the contexts that it runs in.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What an interpreter runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// The image's `python3`, 3.9 or later.
    Python,
    /// The image's `node`, 18 or later.
    JavaScript,
}

/// An interpreter of a sandbox, with variables of its own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Context {
    /// Contexts of two languages may have the same name.
    pub language: Language,
    /// Empty for the one that code runs in by default.
    pub name: String,
}

impl Language {
    pub(crate) const ALL: [Self; 2] = [Self::Python, Self::JavaScript];

    pub(crate) fn program(self) -> &'static str {
        match self {
            Self::Python => "python3",
            Self::JavaScript => "node",
        }
    }

    /// An expression that touches what most cells touch.
    pub(crate) fn plain_cell(self) -> &'static str {
        match self {
            Self::Python => "len(str(sum([1, 2.5]) * 2))",
            Self::JavaScript => "[1, 2.5].map(String).join().length",
        }
    }

    pub(crate) fn on_the_wire(self) -> i32 {
        i32::from(match self {
            Self::Python => keiki_protocol::Language::Python,
            Self::JavaScript => keiki_protocol::Language::JavaScript,
        })
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Python => "python",
            Self::JavaScript => "javascript",
        })
    }
}

impl FromStr for Language {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_ascii_lowercase() {
            "python" | "py" => Ok(Self::Python),
            "javascript" | "js" | "node" => Ok(Self::JavaScript),
            _ => Err("expected python or javascript"),
        }
    }
}

impl Context {
    /// The one of that `name` for `language`.
    pub fn new(language: Language, name: impl Into<String>) -> Self {
        let name = name.into();
        Self { language, name }
    }

    pub(crate) fn unnamed(language: Language) -> Self {
        let name = String::new();
        Self { language, name }
    }

    pub(crate) fn on_the_wire(&self) -> keiki_protocol::Context {
        let (language, name) = (self.language.on_the_wire(), self.name.clone());
        keiki_protocol::Context { language, name }
    }

    pub(crate) fn from_the_wire(context: keiki_protocol::Context) -> Option<Self> {
        let mut known = Language::ALL.into_iter();
        let language = known.find(|it| it.on_the_wire() == context.language)?;
        Some(Self {
            language,
            name: context.name,
        })
    }
}
