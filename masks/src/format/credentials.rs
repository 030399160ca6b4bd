//! `.git-credentials`: one URL on each line.

use crate::rewrite::Rewrite;
use crate::secret::{Care, mask_prose, mask_url};

pub(super) fn mask(file: &mut Rewrite) {
    for line in file.lines().map(str::trim_ascii) {
        if let Some(comment) = line.strip_prefix('#') {
            file.replace(comment, &mask_prose(comment, Care::Wary));
        } else if let Some(url) = mask_url(line, Care::Lenient) {
            file.replace(line, &url);
        } else if !line.is_empty() {
            file.mask_line(line);
        }
    }
}
