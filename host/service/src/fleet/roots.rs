//! Which of the host's directories a tenant may see.

use std::path::{Component, Path, PathBuf};

use super::Fleet;
use crate::error::{Refusal, Reply};

impl Fleet {
    /// One answer for all that is out of reach, so that it tells nothing of the host's other files.
    pub(crate) fn beneath_a_root(&self, tenant: &str, path: &Path) -> Reply<PathBuf> {
        let settings = &self.settings;
        let (home, roots) = (settings.home.path().canonicalize()?, settings.roots.iter());
        let roots =
            Vec::from_iter(roots.filter(|it| it.tenant.as_ref().is_none_or(|own| own == tenant)));
        let is_listed = |path: &Path| roots.iter().any(|it| path.starts_with(&it.path));
        let is_plain = path.components().all(|it| it != Component::ParentDir);
        let real = (is_plain && path.is_absolute()).then(|| path.canonicalize().ok());
        // The home has every tenant's data.
        let is_fit = |it: &PathBuf| {
            is_listed(it) && it.is_dir() && !it.starts_with(&home) && !home.starts_with(it)
        };
        real.flatten().filter(is_fit).ok_or_else(|| {
        Refusal::forbidden(format_args!(
            "workspace: {path:?} is no directory beneath the operator's --workspace-root, or overlaps keiki's home"
        ))
    })
    }
}
