//! A process group that ends when its owner does.
//!
//! Tools start trees of processes, so they run in a group of their own, which can be killed whole.
//! Its leader is a shell that waits for a pipe from us to close and then kills the group. That
//! happens on drop, and equally if this process is killed and runs no destructor.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, test_kill_process_group};

/// How long killed processes get to disappear. The wait has a limit because orphans stay in the
/// group as zombies where PID 1 does not reap them, as in some containers.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
const EXIT_POLL: Duration = Duration::from_millis(5);

/// A command and all of its descendants.
pub(crate) struct ProcessGroup {
    leader: Child,
    command: Option<Child>,
}

impl ProcessGroup {
    /// Makes a group that holds only its leader.
    pub(crate) fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "read -r _; kill -s KILL 0"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self {
            leader,
            command: None,
        })
    }

    /// Starts the group's command. Taking it by value closes our copies of its descriptors.
    pub(crate) fn spawn(&mut self, mut command: Command) -> io::Result<&mut Child> {
        command.process_group(self.leader.id().cast_signed());
        Ok(self.command.insert(command.spawn()?))
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // Waiting closes the leader's input first, which is its cue.
        let _ = self.leader.wait();
        if let Some(command) = &mut self.command {
            let _ = command.kill();
            let _ = command.wait();
        }
        // The caller is about to remove files that a dying process may still be creating.
        let deadline = Instant::now() + EXIT_PATIENCE;
        let group = Pid::from_child(&self.leader);
        while test_kill_process_group(group).is_ok() && Instant::now() < deadline {
            thread::sleep(EXIT_POLL);
        }
    }
}
