//! Git's wildcard patterns, matched within a budget.
//!
//! The guest writes both the patterns and the names. `globset` reads `{a,b}`, `[[:digit:]]` and
//! bytes that are not UTF-8 otherwise than git does, and `gix-glob` backtracks as git does, with
//! no way to stop it. This matcher does not recurse, and counts its steps.

/// How many more comparisons may be made.
pub(super) struct Steps(pub(super) u64);

/// The budget is spent.
pub(super) struct Exhausted;

impl Steps {
    pub(super) fn take(&mut self) -> Result<(), Exhausted> {
        self.0 = self.0.checked_sub(1).ok_or(Exhausted)?;
        Ok(())
    }
}

/// An element of a pattern: over the bytes of a name, or over the names of a path.
enum Piece<T> {
    One(T),
    /// Any number of bytes (`*`) or of names (`**`).
    Run,
}

enum Letter {
    Exactly(u8),
    Any,
    Among(Box<ByteSet>),
}

type Name = Vec<Piece<Letter>>;

pub(super) struct Glob(Vec<Piece<Name>>);

impl Glob {
    /// `None` for an unclosed bracket, an unknown class or a final backslash.
    pub(super) fn parse(mut rest: &[u8]) -> Option<Self> {
        let mut pieces = Vec::new();
        let mut name = Name::new();
        loop {
            let byte = rest.split_off_first().copied();
            let escaped = match byte {
                Some(b'\\') => Some(*rest.split_off_first()?),
                _ => None,
            };
            let piece = match (byte, escaped) {
                (None | Some(b'/'), _) | (_, Some(b'/')) => {
                    let name = std::mem::take(&mut name);
                    if name.len() < 2 || !name.iter().all(|piece| matches!(piece, Piece::Run)) {
                        pieces.push(Piece::One(name));
                    } else if byte == Some(b'/') {
                        pieces.push(Piece::Run);
                    } else {
                        // Only `**/` can stand for no name at all.
                        pieces.extend([Piece::Run, Piece::One(name)]);
                    }
                    if byte.is_none() {
                        return Some(Self(pieces));
                    }
                    continue;
                }
                (Some(b'*'), _) => Piece::Run,
                (Some(b'?'), _) => Piece::One(Letter::Any),
                (Some(b'['), _) => Piece::One(Letter::Among(Box::new(bracket(&mut rest)?))),
                (Some(byte), escaped) => Piece::One(Letter::Exactly(escaped.unwrap_or(byte))),
            };
            name.push(piece);
        }
    }

    pub(super) fn matches(&self, names: &[&[u8]], steps: &mut Steps) -> Result<bool, Exhausted> {
        match_pieces(&self.0, names, steps, |pattern, name, steps| {
            match_pieces(pattern, name, steps, |letter, &byte, _| {
                Ok(match letter {
                    Letter::Exactly(expected) => byte == *expected,
                    Letter::Any => true,
                    Letter::Among(set) => set.contains(byte),
                })
            })
        })
    }
}

/// Matches from the end, where most rules (`*.o`) fail at once. After a mismatch only the latest
/// run needs to grow, which bounds the work by the product of the two lengths.
fn match_pieces<P, T>(
    mut pattern: &[Piece<P>],
    mut items: &[T],
    steps: &mut Steps,
    accepts: impl Fn(&P, &T, &mut Steps) -> Result<bool, Exhausted>,
) -> Result<bool, Exhausted> {
    let mut latest_run = None;
    loop {
        steps.take()?;
        match (pattern, items) {
            ([], []) | ([Piece::Run], _) => return Ok(true),
            ([earlier @ .., Piece::Run], _) => {
                pattern = earlier;
                latest_run = Some((pattern, items));
            }
            ([earlier @ .., Piece::One(one)], [rest @ .., item]) if accepts(one, item, steps)? => {
                (pattern, items) = (earlier, rest);
            }
            _ => {
                let Some((earlier, [rest @ .., _])) = latest_run else {
                    return Ok(false);
                };
                (pattern, items) = (earlier, rest);
                latest_run = Some((pattern, items));
            }
        }
    }
}

/// The bytes that a bracket expression lists.
#[derive(Default)]
struct ByteSet {
    negated: bool,
    low: u128,
    high: u128,
}

impl ByteSet {
    fn extend(&mut self, bytes: impl IntoIterator<Item = u8>) {
        for byte in bytes {
            let half = if byte.is_ascii() {
                &mut self.low
            } else {
                &mut self.high
            };
            *half |= 1 << (byte & 0x7f);
        }
    }

    fn contains(&self, byte: u8) -> bool {
        let half = if byte.is_ascii() { self.low } else { self.high };
        (half & (1 << (byte & 0x7f)) != 0) != self.negated
    }
}

/// Takes what follows a `[` from `rest`, up to and with the `]`.
fn bracket(rest: &mut &[u8]) -> Option<ByteSet> {
    let mut set = ByteSet::default();
    if let [b'!' | b'^', after @ ..] = *rest {
        (set.negated, *rest) = (true, after);
    }
    let mut range_start = None;
    // Kept from one `[:` to the next, so that a line full of them is searched once.
    let mut from_bracket = *rest;
    loop {
        if let [b'[', b':', inner @ ..] = *rest {
            while from_bracket.len() > inner.len() || *from_bracket.first()? != b']' {
                from_bracket.split_off_first();
            }
            if let Some([name @ .., b':']) = inner.get(..inner.len() - from_bracket.len()) {
                set.extend((0..=u8::MAX).filter(class(name)?));
                (range_start, *rest) = (None, from_bracket.get(1..)?);
            } else {
                range_start = Some(literal(rest)?);
            }
        } else if let (Some(start), [b'-', end, ..]) = (range_start, *rest)
            && *end != b']'
        {
            rest.split_off_first();
            set.extend(start..=literal(rest)?);
            range_start = None;
        } else {
            range_start = Some(literal(rest)?);
        }
        set.extend(range_start);
        if let [b']', after @ ..] = *rest {
            *rest = after;
            return Some(set);
        }
    }
}

/// Takes one byte, which may be escaped.
fn literal(rest: &mut &[u8]) -> Option<u8> {
    match *rest.split_off_first()? {
        b'\\' => rest.split_off_first().copied(),
        byte => Some(byte),
    }
}

fn class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}
