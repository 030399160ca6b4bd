//! Builds a make-believe kernel from a mirror of kernel.org on the loopback interface.

#![cfg(test)]

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use keiki_kernel::{Error, Kernel, Source, build_from};
use keiki_toolchain::{Job, Progress, sha256_file};
use tempfile::TempDir;

/// A site with one release of Linux, and a cache to build it into.
struct Fixture {
    site: TempDir,
    source: Source,
    cache: TempDir,
}

impl Fixture {
    /// The release's makefile runs these two commands, to settle the options and to compile.
    fn new(olddefconfig: &str, compile: &str) -> Self {
        let site = TempDir::new().unwrap();
        let tree = site.path().join("linux-6.12.10");
        for directory in [
            "arch/x86/boot",
            "arch/x86/kernel",
            "drivers/virtio",
            "fs/fuse",
            "mm",
            "sound",
            "include/sound",
        ] {
            fs::create_dir_all(tree.join(directory)).unwrap();
        }
        for file in ["sound/Kconfig", "sound/core.h", "include/sound/core.h"] {
            fs::write(tree.join(file), "").unwrap();
        }
        for patch in fs::read_dir("patches").unwrap() {
            let patch = fs::read_to_string(patch.unwrap().path()).unwrap();
            for section in patch.split("--- a/").skip(1) {
                let (_, changes) = section.split_once("+++ b/").unwrap();
                let (file, hunks) = changes.split_once('\n').unwrap();
                let before = hunks
                    .split_inclusive('\n')
                    .filter_map(|line| line.strip_prefix([' ', '-']));
                fs::create_dir_all(tree.join(file).parent().unwrap()).unwrap();
                fs::write(tree.join(file), String::from_iter(before)).unwrap();
            }
        }
        let makefile = format!(
            "tinyconfig: ; @echo CONFIG_TINY=y > .config\n\
             olddefconfig: ; @{olddefconfig}\n\
             bzImage: ; @grep -q dax mm/truncate.c || exit; {compile}; echo elf > vmlinux; echo packed > arch/x86/boot/bzImage\n"
        );
        fs::write(tree.join("Makefile"), makefile).unwrap();
        let mut tar = Command::new("tar");
        tar.current_dir(&site)
            .args(["-cJf", "linux-6.12.10.tar.xz", "linux-6.12.10"]);
        assert!(tar.status().unwrap().success());

        let sum = sha256_file(&site.path().join("linux-6.12.10.tar.xz")).unwrap();
        let sums = format!(
            "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n\
             00  linux-6.12.tar.xz\n00  linux-6.12.10.tar.gz\n{sum}  linux-6.12.10.tar.xz\n\
             ff  linux-6.12.9.tar.xz\n00  linux-6.13.11.tar.xz\n00  patch-6.12.11.xz\n"
        );
        fs::write(site.path().join("sha256sums.asc"), sums).unwrap();
        Self {
            source: Source::Tarball {
                base_url: serve(site.path().to_owned()),
            },
            site,
            cache: TempDir::new().unwrap(),
        }
    }

    fn build(&self) -> Result<Kernel, Error> {
        self.build_with("")
    }

    fn build_with(&self, fragment: &str) -> Result<Kernel, Error> {
        build_from(
            &self.source,
            self.cache.path(),
            fragment,
            &Job::unattended(),
        )
    }

    /// Builds, expecting a failure that leaves nothing behind.
    fn failure(&self, job: &Job<'_>) -> Error {
        let error = build_from(&self.source, self.cache.path(), "", job).unwrap_err();
        assert_eq!(fs::read_dir(&self.cache).unwrap().count(), 0);
        error
    }
}

/// Serves a directory over HTTP until the tests end, and returns its URL.
fn serve(root: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let response = match fs::read(root.join(&path[1..])) {
                Ok(body) => [b"HTTP/1.0 200 OK\r\n\r\n".to_vec(), body].concat(),
                Err(_) => b"HTTP/1.0 404 Not Found\r\n\r\n".to_vec(),
            };
            stream.write_all(&response).unwrap();
        }
    });
    url
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn the_newest_release_is_built_with_the_fragments_over_tinyconfig() {
    let fixture = Fixture::new("true", "true");
    let kernel = fixture.build().unwrap();
    assert_eq!(read(&kernel.vmlinux), "elf\n");
    assert_eq!(read(&kernel.bzimage), "packed\n");
    assert!(read(&kernel.config).starts_with("CONFIG_TINY=y\n"));
    assert!(read(&kernel.config).contains("\nCONFIG_VIRTIO_FS=y\n"));
}

#[test]
fn a_cached_kernel_needs_no_source() {
    let fixture = Fixture::new("true", "true");
    let kernel = fixture.build().unwrap();
    fs::remove_dir_all(&fixture.site).unwrap();
    assert_eq!(fixture.build().unwrap(), kernel);
}

#[test]
fn only_unused_code_is_left_packed() {
    let check = "test ! -e sound/core.h -a -e sound/Kconfig -a -e include/sound/core.h";
    Fixture::new(check, "true").build().unwrap();
}

#[test]
fn a_tarball_that_differs_from_the_published_sum_is_refused() {
    let fixture = Fixture::new("true", "true");
    fs::write(fixture.site.path().join("linux-6.12.10.tar.xz"), "cut").unwrap();
    let error = fixture.failure(&Job::unattended());
    assert!(matches!(error, Error::WrongChecksum { .. }), "{error}");
}

#[test]
fn a_site_without_the_series_is_named() {
    let fixture = Fixture::new("true", "true");
    let sums = fixture.site.path().join("sha256sums.asc");
    fs::write(sums, "00  linux-6.1.12.tar.xz\n").unwrap();
    let message = fixture.failure(&Job::unattended()).to_string();
    assert!(message.ends_with("sha256sums.asc lists no release of Linux 6.12"));
}

#[test]
fn an_option_that_did_not_take_fails_the_build() {
    let fixture = Fixture::new("sed -i /CONFIG_FS_DAX/d .config", "true");
    let message = fixture.failure(&Job::unattended()).to_string();
    assert!(message.ends_with("did not take: CONFIG_FS_DAX=y (it is n)"));
}

#[test]
fn a_users_fragment_overrules_keikis_and_is_cached_by_its_settings() {
    let fixture = Fixture::new("true", "true");
    let own = fixture.build_with("CONFIG_VETH=y\nCONFIG_IPV6=n").unwrap();
    assert!(read(&own.config).ends_with("# CONFIG_IPV6 is not set\nCONFIG_VETH=y\n"));
    let stock = fixture.build().unwrap();
    assert!(!read(&stock.config).contains("CONFIG_VETH"));

    fs::remove_dir_all(&fixture.site).unwrap();
    let reordered = "# CONFIG_IPV6 is not set\n# For podman.\nCONFIG_VETH=y\n";
    assert_eq!(fixture.build_with(reordered).unwrap(), own);
    assert_eq!(fixture.build_with("# Nothing yet.").unwrap(), stock);
}

#[test]
fn a_users_setting_that_does_not_take_or_breaks_sandboxes_is_named() {
    let fixture = Fixture::new("sed -i /CONFIG_VEHT/d .config", "true");
    let message = |fragment| fixture.build_with(fragment).unwrap_err().to_string();
    assert!(message("CONFIG_VEHT=y").ends_with("did not take: CONFIG_VEHT=y (it is n)"));
    assert!(message("CONFIG_EROFS_FS=n").ends_with("needs built in: CONFIG_EROFS_FS"));
}

#[test]
fn a_compiler_error_is_in_the_message() {
    let fixture = Fixture::new("true", "echo 'main.c:1: error: oops' >&2; exit 1");
    let message = fixture.failure(&Job::unattended()).to_string();
    assert!(message.contains("main.c:1: error: oops"), "{message}");
}

#[test]
fn missing_elf_headers_name_their_package() {
    let fixture = Fixture::new("true", "echo 'gelf.h: No such file or directory'; exit 1");
    let message = fixture.failure(&Job::unattended()).to_string();
    assert!(message.contains("libelf-dev"), "{message}");
}

#[test]
fn compiling_counts_files_and_can_be_cancelled() {
    let fixture = Fixture::new("true", "echo '  CC a.o'; echo '  CC b.o'; sleep 600");
    let (cancel, counts) = (AtomicBool::new(false), Mutex::new(Vec::new()));
    let report = |progress: Progress<'_>| {
        if let Some((done, _)) = progress.count {
            counts.lock().unwrap().push(done);
            cancel.store(done == 2, Ordering::Relaxed);
        }
    };
    let error = fixture.failure(&Job::new(&cancel, &report));
    assert_eq!(error.to_string(), "the build was cancelled");
    assert_eq!(*counts.lock().unwrap(), [1, 2]);
}
