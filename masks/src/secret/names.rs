//! What a name says about its value.

/// Any name that has one of these is a credential's.
const CREDENTIAL_PARTS: &str = "password passwd passphrase secret token apikey authorization";
/// So is one that ends in one of these.
const CREDENTIAL_ENDINGS: &str = "pass pwd key auth cookie extraheader";
/// Or has one of these as a word.
const CREDENTIAL_WORDS: &str = "pw psk pin pat otp jwt";
/// Parts of names that are often, not always, a secret's.
const DOUBTFUL_PARTS: &str =
    "pass pwd key auth cred priv salt pepper seed sign hook licen mnemonic code cvv cvc";
/// The last words of names that say where or how, and so hold no secret.
const DESCRIPTIVE_WORDS: &str = "host hostname domain addr address port region zone env \
    environment stage mode level name user username db database schema bucket dir directory path \
    file version locale lang language tz timezone driver connection provider model format \
    timeout ttl size limit";

pub(crate) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '-' | '.')
}

/// Whether `name` is written as environment variables are, `LIKE_THIS`.
pub(crate) fn is_shouted(name: &str) -> bool {
    let fits = |c: char| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_';
    name.starts_with(|c: char| c.is_ascii_uppercase() || c == '_') && name.chars().all(fits)
}

/// Whether `word` is in `list`, whose words are separated by spaces.
pub(super) fn is_listed(word: &str, list: &str) -> bool {
    list.split(' ')
        .any(|known| known.eq_ignore_ascii_case(word))
}

pub(super) fn names_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    CREDENTIAL_PARTS.split(' ').any(|part| name.contains(part))
        || CREDENTIAL_ENDINGS.split(' ').any(|end| name.ends_with(end))
        || words(&name).any(|word| is_listed(word, CREDENTIAL_WORDS))
}

pub(super) fn sounds_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    names_credential(&name) || DOUBTFUL_PARTS.split(' ').any(|part| name.contains(part))
}

pub(super) fn is_descriptive(name: &str) -> bool {
    let last = words(name).next_back();
    last.is_some_and(|word| is_listed(word, DESCRIPTIVE_WORDS))
}

fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|c: char| !c.is_ascii_alphabetic())
}
