//! Reads the configuration of make-believe kernels.

#![cfg(test)]

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use keiki_kernel::{Error, REQUIRED, missing_options};
use tempfile::{NamedTempFile, TempDir};

const BARE_ELF: &[u8] = b"\x7fELF IKCFG_ST is only mentioned here";

/// Everything that keiki requires, except that virtio-fs is a module.
fn config() -> String {
    let all = REQUIRED.join("=y\n") + "=y\n";
    all.replace("CONFIG_VIRTIO_FS=y", "CONFIG_VIRTIO_FS=m")
}

fn file_of(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn compress(command: &str, bytes: &[u8]) -> Vec<u8> {
    let input = file_of(bytes).reopen().unwrap();
    let mut shell = Command::new("sh");
    let output = shell.args(["-c", command]).stdin(input).output().unwrap();
    assert!(output.status.success(), "{command}");
    output.stdout
}

fn elf() -> Vec<u8> {
    let packed = compress("gzip", config().as_bytes());
    [BARE_ELF, b"IKCFG_ST", &packed, b"IKCFG_ED and more"].concat()
}

fn bzimage(command: &str) -> Vec<u8> {
    let mut payload = compress(command, &elf());
    if command != "gzip" {
        payload.extend(u32::try_from(elf().len()).unwrap().to_le_bytes());
    }
    let mut header = vec![0; 3 * 512 + 100];
    header[0x1f1] = 2;
    header[0x202..0x206].copy_from_slice(b"HdrS");
    header[0x248] = 100;
    header[0x24c..0x250].copy_from_slice(&u32::try_from(payload.len()).unwrap().to_le_bytes());
    [header, payload, b"the decompressor".to_vec()].concat()
}

#[track_caller]
fn assert_lacks_virtio_fs(kernel: &Path) {
    let missing = missing_options(kernel).unwrap();
    assert_eq!(missing.unwrap(), ["CONFIG_VIRTIO_FS"]);
}

#[test]
fn an_elf_kernel_gives_its_embedded_configuration() {
    assert_lacks_virtio_fs(file_of(&elf()).path());
}

#[test]
fn a_bzimage_is_unpacked_to_find_it() {
    for command in ["gzip", "lz4 -l", "xz --x86 --lzma2", "xz -F lzma", "zstd"] {
        assert_lacks_virtio_fs(file_of(&bzimage(command)).path());
    }
}

#[test]
fn a_file_beside_the_kernel_stands_in_for_it() {
    for config_name in ["config-6.1.0-9-amd64", "vmlinuz-6.1.0-9-amd64.config"] {
        let boot = TempDir::new().unwrap();
        let kernel = boot.path().join("vmlinuz-6.1.0-9-amd64");
        let link = boot.path().join("vmlinuz");
        fs::write(&kernel, BARE_ELF).unwrap();
        symlink(&kernel, &link).unwrap();
        assert_eq!(missing_options(&kernel).unwrap(), None);

        fs::write(boot.path().join(config_name), config()).unwrap();
        assert_lacks_virtio_fs(&kernel);
        assert_lacks_virtio_fs(&link);
    }
}

#[test]
fn other_files_are_not_kernels() {
    let cut_short = &bzimage("gzip")[..3 * 512 + 110];
    let files = [b"", &b"#!/bin/sh\n"[..], &[0; 4096], cut_short].map(file_of);
    let paths = files.iter().map(NamedTempFile::path);
    for path in paths.chain(["/", "/dev/zero"].map(Path::new)) {
        assert!(matches!(missing_options(path), Err(Error::NotAKernel(_))));
    }
}
