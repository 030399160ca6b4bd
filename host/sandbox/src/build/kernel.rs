//! A template's kernel: keiki's own, that with a recipe's options, or a file that is kept as a copy.

use std::fs;
use std::path::{Path, PathBuf};

use keiki_recipe::Recipe;
use keiki_rootfs::LayerId;
use keiki_toolchain::{cache, sha256_file};

use crate::template::{Kernel, Traits};
use crate::{Build, Error, Home, Result};

/// Its name in the cache, and in the layer that carries it through a registry.
pub(super) const FILE: &str = "vmlinux";
const MAX_BYTES: u64 = 1 << 30;

pub(super) fn provide(
    home: &Home,
    recipe: &Recipe,
    pulled: Option<LayerId>,
    build: &Build<'_>,
) -> Result<Kernel> {
    let is_stock = recipe.kernel.is_none() && recipe.kernel_config.is_none() && pulled.is_none();
    let path = match (&recipe.kernel, &recipe.kernel_config, pulled) {
        (Some(file), ..) => {
            let mut machine = Traits::default().machine();
            machine.kernel = Some(file.clone());
            machine.check()?;
            let copy = |to: &Path| {
                fs::copy(file, to)
                    .map(drop)
                    .map_err(Error::file("copy", file))
            };
            keep(home, &sha256_file(file)?, build, copy)?
        }
        (_, Some(file), _) => {
            let fragment = fs::read_to_string(file).map_err(Error::file("read", file))?;
            keiki_kernel::build_with(&home.cache(), &fragment, build)?.vmlinux
        }
        (.., Some(layer)) => keep(home, &layer.to_string(), build, |to| {
            let tree = home.images().compose(&[layer], build)?.tree()?;
            let bytes = tree.read(&Path::new("/").join(FILE), MAX_BYTES)?;
            let missing = || Error::Invalid("the image lacks the kernel that it announces".into());
            fs::write(to, bytes.ok_or_else(missing)?).map_err(Error::file("write", to))
        })?,
        _ => keiki_kernel::build(&home.cache(), build)?.vmlinux,
    };
    let path = path.strip_prefix(home.path()).unwrap_or(&path).into();
    Ok(Kernel { path, is_stock })
}

fn keep(
    home: &Home,
    digest: &str,
    build: &Build<'_>,
    write: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let fill = |workshop: &cache::Workshop| write(&workshop.output.join(FILE));
    Ok(cache::get_or_build(&home.cache(), &format!("kernel-{digest}"), build, fill)?.join(FILE))
}
