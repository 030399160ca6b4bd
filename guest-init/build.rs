//! Lists the drivers' files, so that init can carry them.

use std::fmt::Write;
use std::path::{self, Path};
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for folder in ["keiki_driver", "node"] {
        let directory = path::absolute(Path::new("drivers").join(folder))?;
        println!("cargo::rerun-if-changed={}", directory.display());
        let mut entries = fs::read_dir(&directory)?.collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(fs::DirEntry::file_name);
        let mut list = String::new();
        for entry in entries.iter().filter(|it| it.path().is_file()) {
            let (name, path) = (entry.file_name(), entry.path());
            write!(list, "({name:?}, include_str!({path:?})),")?;
        }
        fs::write(
            Path::new(&env::var("OUT_DIR")?).join(folder),
            format!("[{list}]"),
        )?;
    }
    Ok(())
}
