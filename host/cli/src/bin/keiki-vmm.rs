//! A monitor with Firecracker's command line and API.

fn main() -> std::process::ExitCode {
    keiki_firecracker::main()
}
