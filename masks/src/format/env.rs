//! `.env` files and direnv's `.envrc`. Any variable may be a secret.

use super::assignments::Dialect;
use crate::rewrite::Rewrite;
use crate::secret::{Care, mask_variable};

/// Commands that take names and paths. Every other is masked, the `fi` with its `if`, so that a
/// shell can still run what is left.
const COMMANDS: &str = "use layout dotenv dotenv_if_exists source source_up source_up_if_exists \
    source_env source_env_if_exists watch_file strict_env PATH_add path_add export unset set";

pub(super) fn mask(file: &mut Rewrite) {
    let dialect = Dialect {
        comment_marks: &['#'],
        name_punctuation: "_.-",
        backslash_continues: true,
        is_harmless_line,
        mask_name: str::to_owned,
        mask_value: mask_variable,
    };
    dialect.mask(file);
}

fn is_harmless_line(line: &str) -> bool {
    let mut words = line.split_ascii_whitespace();
    let command = words.next().unwrap_or_default();
    // `set NAME value` assigns in fish, and `export NAME value` is a slip for `NAME=value`.
    let most_words = match command {
        "set" | "export" => 1,
        _ => usize::MAX,
    };
    COMMANDS.split(' ').any(|known| known == command)
        && words.count() <= most_words
        && line
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || " \t_-+./~$".contains(c))
        && !Care::Wary.finds_token(line)
}
