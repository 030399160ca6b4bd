//! Sums a workspace's sales in one sandbox, and shows that a second shares nothing with it.
//!
//! From the repository's root, after `make`: `cargo run --release --example sales`.

use std::process::ExitCode;

use keiki_emulator::{Choice, Command, Emulator, Placement, choose, shell_status};
use keiki_sandbox::{Build, Home, Job, Options, Template};

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let (home, build) = (Home::from_env()?, Build::unattended());
    let template = Template::open_or_build(&home, "python", &build)?;

    // On a machine with no usable KVM, run this same program again in the emulated host.
    if let Placement::Emulate { .. } = choose(Choice::Auto)? {
        let mut again = Command::new(std::env::current_exe()?);
        again.writable.push(home.path().into());
        let status = Emulator::prepare(&home.cache(), &build)?.run(&again)?;
        return Ok(shell_status(status).into());
    }

    let snapshot = template.warm(&template.machine(), &build)?;
    let mut options = Options::default();
    options.workspace = Some("examples/sales".into());

    let mut first = snapshot.spawn(&options)?;
    first.run(&Job::code(
        "import pandas as pd; sales = pd.read_csv('sales.csv')",
    ))?;
    let total = first.run(&Job::code("int(sales.amount.sum())"))?;
    println!("total: {}", total.value().unwrap_or_default());

    let known = snapshot
        .spawn(&options)?
        .run(&Job::code("'sales' in globals()"))?;
    println!(
        "the second sandbox knows of it: {}",
        known.value().unwrap_or_default()
    );
    Ok(ExitCode::SUCCESS)
}
