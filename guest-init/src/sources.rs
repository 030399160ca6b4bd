//! The drivers' source files, which init carries so that an image needs nothing of keiki's.

use std::path::Path;
use std::{fs, io};

use keiki_protocol::Language;

type Files = &'static [(&'static str, &'static str)];

const PYTHON: Files = &include!(concat!(env!("OUT_DIR"), "/keiki_driver"));
const NODE: Files = &include!(concat!(env!("OUT_DIR"), "/node"));

/// Keeps the working directory off the path until the driver has imported what it needs.
const BOOTSTRAP: &str = "import sys; sys.path[:] = ['/run/keiki', *filter(None, sys.path)]; from keiki_driver.start import main; main()";

/// Writes a language's driver, and returns the arguments with which its interpreter runs that.
pub(crate) fn install(language: Language) -> io::Result<&'static [&'static str]> {
    let (folder, files, arguments): (_, _, &[_]) = match language {
        Language::Python => ("/run/keiki/keiki_driver", PYTHON, &["-u", "-c", BOOTSTRAP]),
        Language::JavaScript => ("/run/keiki/node", NODE, &["/run/keiki/node/start.js"]),
    };
    fs::create_dir_all(folder)?;
    for (name, source) in files {
        let path = Path::new(folder).join(name);
        // Another context's driver may be reading it.
        if !fs::read(&path).is_ok_and(|bytes| bytes == source.as_bytes()) {
            fs::write(path, source)?;
        }
    }
    Ok(arguments)
}
