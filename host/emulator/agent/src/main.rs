//! PID 1 of the emulated host: sets the machine up, runs one program, and reports how it ended.

#![forbid(unsafe_code)]

mod filesystem;
mod listeners;
mod machine;
mod program;

use std::fs::File;
use std::thread;

use anyhow::Result;
use keiki_emulator_agent::Port;
use keiki_emulator_agent::control::{self, Launch, Order, Report};
use rustix::system::{RebootCommand, reboot};

use crate::program::Program;

fn main() {
    match serve() {
        // The outer half ends the machine once it has all of the output.
        Ok(()) => loop {
            thread::park();
        },
        Err(error) => give_up(&error),
    }
}

/// A PID 1 that exits would bury its message under a kernel panic.
fn give_up(error: &anyhow::Error) {
    eprintln!("agent: {error:#}");
    let _ = reboot(RebootCommand::Restart);
}

fn serve() -> Result<()> {
    filesystem::mount_devices()?;
    machine::load_modules()?;
    let port = machine::open_port(Port::Control)?;
    control::send(&port, &Report::Ready)?;
    let outcome = run(&port).unwrap_or_else(|error| Report::Failed(format!("{error:#}")));
    Ok(control::send(&port, &outcome)?)
}

fn run(port: &File) -> Result<Report> {
    let launch: Launch = control::receive(port)?;
    machine::set_time(launch.now)?;
    machine::raise_loopback()?;
    filesystem::enter_outer_tree(&launch.writable)?;

    let (mut command, pipes) = Program::prepare(&launch)?;
    let listeners = listeners::start(&launch.listeners, launch.errands)?;
    let spawned = command.spawn();
    // It holds the program's ends of the pipes.
    drop(command);
    let program = match spawned {
        Ok(child) => Program::new(&child),
        Err(error) => match error.raw_os_error() {
            Some(errno) => return Ok(Report::CannotExecute(errno)),
            None => return Err(error.into()),
        },
    };
    control::send(port, &Report::Started)?;

    let orders = port.try_clone()?;
    thread::spawn(move || {
        while let Ok(order) = control::receive(&orders) {
            match order {
                Order::Signal(signal) => program.signal(signal),
                // The old size is no reason to end the program.
                Order::Resize(terminals) => drop(pipes.publish(terminals)),
                Order::Nudge => {}
            }
        }
    });
    let status = program.wait()?;
    program::end_all_others();
    // This resets the connections that nobody accepted, so that every one comes to an end.
    drop(listeners);
    rustix::fs::sync();
    Ok(Report::Ended(status))
}
