//! A copy's `--chmod`: an octal number, or clauses such as `u=rwX,go+r`.

use crate::text::quoted;

pub(super) const PERMISSIONS: u32 = 0o7777;

/// Changes to a mode, in order. With none, the mode is kept.
#[derive(Clone, Debug)]
pub(crate) struct Mode(Vec<Change>);

#[derive(Clone, Debug)]
struct Change {
    /// The bits that belong to those whom the clause names.
    who: u32,
    operator: char,
    bits: u32,
    /// `X`: execution too, for a directory or what someone can already execute.
    search: bool,
}

impl Mode {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let changes = if text.is_empty() {
            Some(Vec::new())
        } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
            let bits = u32::from_str_radix(text, 8)
                .ok()
                .filter(|bits| *bits <= PERMISSIONS);
            bits.map(|bits| {
                vec![Change {
                    who: PERMISSIONS,
                    operator: '=',
                    bits,
                    search: false,
                }]
            })
        } else {
            text.split(',').try_fold(Vec::new(), clause)
        };
        // More than anyone writes, and each is applied to every file.
        let changes = changes.filter(|changes| changes.len() <= 32);
        changes
            .map(Self)
            .ok_or_else(|| format!("{} is not a mode; write it like 755 or u+x", quoted(text)))
    }

    pub(super) fn apply(&self, mode: u32, directory: bool) -> u32 {
        self.0.iter().fold(mode, |mode, change| {
            let search = change.search && (directory || mode & 0o111 != 0);
            let bits = (change.bits | if search { 0o111 } else { 0 }) & change.who;
            match change.operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !change.who | bits,
            }
        })
    }
}

fn clause(mut changes: Vec<Change>, text: &str) -> Option<Vec<Change>> {
    let (people, actions) = text.split_at(text.find(['+', '-', '='])?);
    let mut who = if people.is_empty() { PERMISSIONS } else { 0 };
    for c in people.chars() {
        who |= match c {
            'u' => 0o4700,
            'g' => 0o2070,
            'o' => 0o1007,
            'a' => PERMISSIONS,
            _ => return None,
        };
    }
    for c in actions.chars() {
        match c {
            '+' | '-' | '=' => changes.push(Change {
                who,
                operator: c,
                bits: 0,
                search: false,
            }),
            'X' => changes.last_mut()?.search = true,
            'r' => changes.last_mut()?.bits |= 0o444,
            'w' => changes.last_mut()?.bits |= 0o222,
            'x' => changes.last_mut()?.bits |= 0o111,
            's' => changes.last_mut()?.bits |= 0o6000,
            't' => changes.last_mut()?.bits |= 0o1000,
            _ => return None,
        }
    }
    Some(changes)
}
