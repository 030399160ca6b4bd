//! Templates, and the sandboxes that are cloned from them.
//!
//! A [`Template`] is a root image and how to start it. Booting it once and freezing it gives its warm
//! [`Snapshot`], and each [`Sandbox`] is a private copy of that, in which [`Job`]s run. A
//! sandbox can itself be [saved](Sandbox::save), [forked](Sandbox::fork) and
//! [rolled back](Sandbox::rollback), and its workspace comes out as a [patch](Sandbox::patch).
//!
//! ```no_run
//! use keiki_sandbox::{Build, Home, Job, Options, Template};
//!
//! # fn main() -> keiki_sandbox::Result<()> {
//! let build = Build::unattended();
//! let template = Template::open_or_build(&Home::from_env()?, "python", &build)?;
//! let snapshot = template.warm(&template.machine(), &build)?;
//! let mut sandbox = snapshot.spawn(&Options::default())?;
//! let output = sandbox.run(&Job::code("6 * 7"))?;
//! assert_eq!(output.value().as_deref(), Some("42"));
//! # Ok(())
//! # }
//! ```
//!
//! The machine needs a usable KVM and the `keiki-launcher` executable: see [`find_launcher`].

#![forbid(unsafe_code)]

mod attachment;
mod background;
mod boot;
mod build;
mod catalog;
mod changes;
mod disk;
mod error;
mod files;
mod home;
mod job;
mod language;
mod layout;
mod machine;
mod metadata;
mod network;
mod options;
mod origin;
mod output;
mod peer;
mod pool;
mod ports;
mod prune;
mod results;
mod root;
mod running;
mod sandbox;
mod saving;
mod served;
mod session;
mod snapshot;
mod template;
mod template_pool;
mod text;
mod warm;
mod warming;

pub use background::Process;
pub use build::{Cache, Foundation};
pub use catalog::Description;
pub use changes::{Changes, Masked, Patch};
pub use error::{Error, Result};
pub use files::{FileChange, FileEvent, FileInfo, FileKind, FileReader, FileWriter, Files, Watch};
pub use home::{Home, find_launcher};
pub use job::{Job, Program, Terminal};
pub use keiki_patch::Options as PatchOptions;
pub use keiki_protocol::JobId;
pub use keiki_recipe::Recipe;
pub use keiki_rootfs::Hold;
pub use keiki_toolchain::{Job as Build, Progress};
pub use keiki_vmm::{Gap, MAX_VCPUS, Phase, Prefetch, Statistics};
pub use keiki_workspace::{Masks, Mode as WorkspaceMode, Quota, Treatment};
pub use language::{Context, Language};
pub use machine::Machine;
pub use network::Network;
pub use options::{Mount, Options};
pub use output::{Captured, Event, Outcome, Output, Reason, Stream};
pub use pool::Pool;
pub use ports::Call;
pub use prune::Pruned;
pub use results::{CellResult, ResultReader};
pub use sandbox::Sandbox;
#[cfg(feature = "fuzzing")]
pub use session::fuzzing;
pub use snapshot::Snapshot;
pub use template::Template;
pub use template_pool::TemplatePool;
pub use text::printable;

// For keiki's own benchmark and service. What is hidden may change in any release.
#[doc(hidden)]
pub use {boot::BootFiles, build::Payer, peer::Peer};

/// What a sandbox may reach, how its connections leave the host, and the record of them.
pub mod egress {
    pub use keiki_egress::{
        Direct, Error, Event, Grant, Limits, Observer, Policy, Result, Route, Rule, Uplink, Verdict,
    };
}

/// The parts of a [`Recipe`].
pub mod recipe {
    pub use keiki_recipe::{Base, Directive, Error, Language, Place, ReadOptions, Ready, Start};
}
