//! The process that keiki starts to fork its monitors.

#[expect(unsafe_code, reason = "the launcher takes over the process")]
fn main() -> std::process::ExitCode {
    // SAFETY: nothing has run before this.
    unsafe { keiki_vmm::launcher_main() }
}
