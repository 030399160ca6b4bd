//! Turns the text of an access control list, as `tar --acls` writes it, into Linux's attribute.

const VERSION: u32 = 2;
const NO_ID: u32 = u32::MAX;
/// The owner, the group and the others, which a mode holds too.
const BASE_ENTRIES: usize = 3;

/// There is no attribute for a list that says no more than the mode, or that is garbled, or that
/// has a name without its number: whom that meant is known only where the archive was made.
pub(super) fn encode(text: &[u8], is_default: bool) -> Option<Vec<u8>> {
    let lines = std::str::from_utf8(text).ok()?.split([',', '\n']);
    let lines = lines.filter(|line| !line.is_empty());
    let mut entries = lines.map(parse).collect::<Option<Vec<_>>>()?;
    if entries.len() < BASE_ENTRIES + usize::from(!is_default) {
        return None;
    }
    entries.sort_unstable();
    let mut bytes = VERSION.to_le_bytes().to_vec();
    for (tag, id, permissions) in entries {
        bytes.extend([tag, permissions].into_iter().flat_map(u16::to_le_bytes));
        bytes.extend(id.to_le_bytes());
    }
    Some(bytes)
}

/// `KIND:WHO:rwx`, with `:ID` after it from some programs.
fn parse(line: &str) -> Option<(u16, u32, u16)> {
    let mut fields = line.split('#').next()?.trim().split(':');
    let (kind, who, letters) = (fields.next()?, fields.next()?, fields.next()?);
    let mut id = || fields.next().unwrap_or(who).parse().ok();
    let (tag, id) = match (kind, who) {
        ("user", "") => (0x01, NO_ID),
        ("user", _) => (0x02, id()?),
        ("group", "") => (0x04, NO_ID),
        ("group", _) => (0x08, id()?),
        ("mask", "") => (0x10, NO_ID),
        ("other", "") => (0x20, NO_ID),
        _ => return None,
    };
    let bit = |letter, bit| if letters.contains(letter) { bit } else { 0 };
    Some((tag, id, bit('r', 4) | bit('w', 2) | bit('x', 1)))
}
