//! The `keiki-init` binary.
//!
//! It has a C entry point because Rust's own aborts when there is neither a console nor
//! `/dev/null`, as in a bare initramfs, and ignores SIGPIPE, which every job would inherit.

#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
#[expect(unsafe_code, reason = "nothing else in the program is named main")]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    keiki_init::run()
}
