//! Root images for keiki's templates.
//!
//! A stock image is a minimal Debian, plus a recipe from `templates/`, as an uncompressed EROFS
//! that a guest can map with DAX. The recipes are compiled in, so building needs no checkout.

#![forbid(unsafe_code)]

mod assemble;
mod recipe;

use std::fs::{self, File};
use std::io;
use std::io::ErrorKind::{InvalidData, NotFound};
use std::path::{Path, PathBuf};

use keiki_toolchain::cache::{self, Workshop};
use keiki_toolchain::{IoContext, Job, sha256_file};

use crate::recipe::Recipe;

/// The names of the stock templates.
pub const STOCK: &[&str] = &[recipe::PYTHON.name];

const IMAGE_FILE: &str = "root.erofs";

/// A built root image, and how to run programs in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The EROFS file. Its length is a multiple of 2 MiB, as virtio-pmem needs.
    pub path: PathBuf,
    /// The file's SHA-256, in hexadecimal.
    pub sha256: String,
    /// The environment that programs start with.
    pub env: Vec<(String, String)>,
    /// The account that programs run as.
    pub user: String,
    /// The Python modules that a warm interpreter should have imported.
    pub preload: Vec<String>,
    /// For some modules, a short cell that touches what most uses of the module touch.
    pub rehearsals: Vec<(String, String)>,
}

/// Why an image could not be built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The name is not in [`STOCK`].
    #[error("there is no stock template named {0:?}; keiki has: {names}", names = STOCK.join(", "))]
    UnknownTemplate(String),
    /// An ordinary user could not become root of a user namespace.
    #[error(
        "building a root image needs root, or user namespaces and a range of ids for this user \
         in /etc/subuid and /etc/subgid (see usermod --add-subuids and --add-subgids)"
    )]
    NoUserNamespace(#[source] keiki_toolchain::Error),
    /// A tool, a download or the cache failed, or the job was cancelled.
    #[error(transparent)]
    Toolchain(#[from] keiki_toolchain::Error),
}

/// A hash of everything compiled in that shapes the stock image `name`.
pub fn fingerprint(name: &str) -> Result<String, Error> {
    Recipe::named(name).map(Recipe::fingerprint)
}

/// Returns the stock image `name` from `cache_dir`, building it first if it is not there.
///
/// Finding it there takes no tool and no network.
pub fn build_stock(name: &str, cache_dir: &Path, job: &Job<'_>) -> Result<Image, Error> {
    let recipe = Recipe::named(name)?;
    let entry = format!("rootfs-{name}-{}", recipe.fingerprint());
    let get = || cache::get_or_build(cache_dir, &entry, job, |it| build(recipe, it, job));
    let directory = get()?;
    let is_damaged = |error: io::Error| matches!(error.kind(), InvalidData | NotFound);
    if sha256_of(&directory.join(IMAGE_FILE)).is_err_and(is_damaged) {
        fs::remove_dir_all(&directory).cannot("remove", &directory)?;
        get()?;
    }

    let path = directory.join(IMAGE_FILE);
    let owned = |&(name, value): &(&str, &str)| (name.to_owned(), value.to_owned());
    Ok(Image {
        sha256: sha256_of(&path).cannot("read the digest of", &path)?,
        path,
        env: recipe.env.iter().map(owned).collect(),
        rehearsals: recipe.rehearsals.iter().map(owned).collect(),
        user: recipe::USER.to_owned(),
        preload: recipe.preload.iter().copied().map(str::to_owned).collect(),
    })
}

/// Hashing an image takes too long to do on each use, so the result is kept beside it.
pub fn digest_path(image: &Path) -> PathBuf {
    image.with_extension("erofs.sha256")
}

/// The SHA-256 that was recorded when `image` was built. One recipe need not give the same twice.
///
/// An image that has been written to since is hashed again, and is an error if it differs.
pub fn sha256_of(image: &Path) -> io::Result<String> {
    let record = File::open(digest_path(image))?;
    let (recorded, written) = (io::read_to_string(&record)?, image.metadata()?.modified()?);
    if written > record.metadata()?.modified()? {
        if sha256_file(image).map_err(io::Error::other)? != recorded {
            return Err(io::Error::new(InvalidData, "it is damaged"));
        }
        // It was only copied. If this fails, the next use hashes it too.
        let _ = record.set_modified(written);
    }
    Ok(recorded)
}

fn build(recipe: &Recipe, workshop: &Workshop, job: &Job<'_>) -> Result<(), Error> {
    let image = workshop.output.join(IMAGE_FILE);
    assemble::assemble(recipe, &workshop.scratch, &image, job)?;
    let digest = digest_path(&image);
    Ok(fs::write(&digest, sha256_file(&image)?).cannot("write", &digest)?)
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn an_image_that_was_written_to_is_hashed_again() {
        let directory = tempfile::tempdir().unwrap();
        let image = directory.path().join(IMAGE_FILE);
        let rewrite = |bytes: &str, seconds| {
            fs::write(&image, bytes).unwrap();
            let later = SystemTime::now() + Duration::from_secs(seconds);
            File::open(&image).unwrap().set_modified(later).unwrap();
        };
        rewrite("whole", 0);
        let digest = sha256_file(&image).unwrap();
        fs::write(digest_path(&image), &digest).unwrap();

        rewrite("whole", 10);
        assert_eq!(sha256_of(&image).unwrap(), digest);
        rewrite("who", 20);
        assert_eq!(sha256_of(&image).unwrap_err().kind(), InvalidData);
    }
}
