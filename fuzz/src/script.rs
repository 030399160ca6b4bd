//! Inputs that are a setting and then a list of steps, in postcard.
//!
//! Seeds and findings can so be written as values. Bytes that are no step are passed over, so a
//! mutation spoils one step and not all that follow.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Keeps every input quick.
const MAX_STEPS: usize = 128;

pub(crate) fn encode<T: Serialize>(setting: impl Serialize, steps: &[T]) -> Vec<u8> {
    let start = postcard::to_stdvec(&setting).unwrap();
    (steps.iter()).fold(start, |bytes, it| postcard::to_extend(it, bytes).unwrap())
}

/// Has `run` take the script. With `FUZZ_SHOW` set, prints it first.
pub(crate) fn play<S, T>(input: &[u8], run: impl FnOnce(S, &[T]))
where
    S: DeserializeOwned + Debug,
    T: DeserializeOwned + Debug,
{
    let Ok((setting, mut rest)) = postcard::take_from_bytes(input) else {
        return;
    };
    let mut steps = Vec::new();
    while !rest.is_empty() && steps.len() < MAX_STEPS {
        match postcard::take_from_bytes(rest) {
            Ok((step, after)) => {
                steps.push(step);
                rest = after;
            }
            Err(_) => rest = &rest[1..],
        }
    }
    if std::env::var_os("FUZZ_SHOW").is_some() {
        eprintln!("{setting:?}");
        steps.iter().for_each(|step| eprintln!("  {step:?}"));
    }
    run(setting, &steps);
}

/// Little-endian words, of which most requests to a device are made.
pub(crate) fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
