//! Starts `keiki-vmm` in a jail, with the command line of Firecracker's jailer.

#[expect(unsafe_code, reason = "the jailer takes over the process")]
fn main() -> std::process::ExitCode {
    // SAFETY: nothing has run before this.
    unsafe { keiki_firecracker::jailer::main() }
}
