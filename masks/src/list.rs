//! The list of masks: the stock names, and the patterns that a user adds or exempts.

use serde::{Deserialize, Serialize};

use crate::pattern::{Error, Pattern};
use crate::{Format, stock};

/// The most patterns that a list holds, added and exempted together.
pub const MAX_PATTERNS: usize = 256;

/// What a guest gets in place of a file or directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// Nothing: the name does not exist.
    Hide,
    /// The file's content after [`Format::mask`].
    Mask(Format),
}

/// Which files are masked and which directories are hidden.
///
/// A pattern without a slash matches a name at any depth, and one with a slash matches from the
/// root. A trailing slash matches only directories. `*` and `?` match within a name, and `**`
/// matches any number of directories. ASCII case is ignored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Masks {
    // The stock names are code, so that the usual list is three bytes and no allocation.
    stock: bool,
    added: Vec<Pattern>,
    exempt: Vec<Pattern>,
}

impl Masks {
    /// The usual homes of secrets: `.env` files, `.npmrc`, `.pypirc`, `.netrc`,
    /// `.git-credentials`, git's configuration, `.ssh/`, `.aws/` and keiki's own keys.
    pub const fn stock() -> Self {
        Self::without_patterns(true)
    }

    /// A list that masks nothing.
    pub const fn none() -> Self {
        Self::without_patterns(false)
    }

    const fn without_patterns(stock: bool) -> Self {
        Self {
            stock,
            added: Vec::new(),
            exempt: Vec::new(),
        }
    }

    /// Whether the list has nothing to mask or hide.
    pub fn is_empty(&self) -> bool {
        !self.stock && self.added.is_empty()
    }

    /// Masks the files, and hides the directories, that `pattern` matches.
    pub fn add(&mut self, pattern: &str) -> Result<(), Error> {
        self.check_room()?;
        self.added.push(Pattern::parse(pattern)?);
        Ok(())
    }

    /// Leaves alone what `pattern` matches and all beneath it, whatever is added before or after.
    /// What lies in a hidden directory stays hidden unless that directory is exempt.
    pub fn exempt(&mut self, pattern: &str) -> Result<(), Error> {
        self.check_room()?;
        self.exempt.push(Pattern::parse(pattern)?);
        Ok(())
    }

    fn check_room(&self) -> Result<(), Error> {
        if self.added.len() + self.exempt.len() < MAX_PATTERNS {
            Ok(())
        } else {
            Err(Error::TooMany)
        }
    }

    /// The rule for `path`, given as its components from the workspace's root.
    /// Everything beneath a hidden directory is hidden too.
    pub fn rule(&self, path: &[&[u8]], is_directory: bool) -> Option<Rule> {
        let first_match = |patterns: &[Pattern]| {
            let depths = patterns.iter();
            depths
                .filter_map(|p| p.first_match(path, is_directory))
                .min()
        };
        let stock = self.stock.then(|| stock::first_match(path, is_directory));
        let depths = [stock.flatten(), first_match(&self.added)];
        let depth = depths.into_iter().flatten().min()?;
        if first_match(&self.exempt).is_some_and(|exempt| exempt <= depth) {
            None
        } else if is_directory || depth < path.len() {
            Some(Rule::Hide)
        } else {
            Some(Rule::Mask(stock::format(path)))
        }
    }

    /// Whether a path that ends in `name` can have a [rule](Self::rule), given that its parent
    /// has none.
    pub fn may_match(&self, name: &[u8]) -> bool {
        (self.stock && stock::may_match(name)) || self.added.iter().any(|p| p.may_match(name))
    }

    /// Whether it masks all that the stock list does.
    pub fn includes_stock(&self) -> bool {
        self.stock && self.exempt.is_empty()
    }

    /// Whether the rules for what lies beneath `directory` depend on its path, so that renaming
    /// it could take something out from under a pattern.
    ///
    /// Ask about both the old and the new path: moving a directory to where an exemption applies
    /// uncovers its files too.
    pub fn anchors(&self, directory: &[&[u8]]) -> bool {
        let mut patterns = self.added.iter().chain(&self.exempt);
        (self.stock && stock::anchors(directory))
            || (!self.is_empty() && patterns.any(|p| p.anchors(directory)))
    }
}

impl Default for Masks {
    fn default() -> Self {
        Self::stock()
    }
}

/// A decoded list, before its length is checked.
#[derive(Deserialize)]
struct Unchecked {
    stock: bool,
    added: Vec<Pattern>,
    exempt: Vec<Pattern>,
}

impl TryFrom<Unchecked> for Masks {
    type Error = Error;

    fn try_from(list: Unchecked) -> Result<Self, Error> {
        if list.added.len() + list.exempt.len() > MAX_PATTERNS {
            return Err(Error::TooMany);
        }
        Ok(Self {
            stock: list.stock,
            added: list.added,
            exempt: list.exempt,
        })
    }
}
