//! What counts as a secret, whichever format it stands in.

mod names;
mod prose;
mod tokens;
mod url;
mod values;

pub(crate) use names::{is_name_char, is_shouted};
pub(crate) use prose::mask_prose;
pub(crate) use tokens::Care;
pub(crate) use url::mask_url;
pub(crate) use values::{mask_secret, mask_setting, mask_variable};
