//! Measures boot, clones, forks, files and devices, for keiki and for its peers in the same run.
//!
//! Every monitor runs the same kernel, image and init, is spoken to by the same code, and takes its
//! turn for each sample, so that a change in the host's load falls on all alike. Every sample checks
//! the guest's answer. `docs/performance.md` defines each measure.

mod api;
mod block;
mod contenders;
mod density;
mod egress;
mod error;
mod fork;
mod fs;
mod gateway;
mod host;
mod latency;
mod load;
mod network;
mod report;
mod sample;
mod service;
mod settings;
mod staging;
mod statistics;
mod transfer;

use keiki_sandbox::Build;

use crate::contenders::Field;
pub use crate::contenders::Virtiofsd;
pub use crate::error::{Error, Result};
pub use crate::fs::FsSettings;
pub use crate::report::Report;
pub use crate::service::ServiceSettings;
pub use crate::settings::{Settings, Suite, Workload};

/// Runs the suites that `settings` names. This needs a usable KVM.
///
/// `keep` gets the results so far before each further suite, which may fail or be interrupted.
pub fn run(settings: &Settings, build: &Build<'_>, keep: impl Fn(&Report)) -> Result<Report> {
    host::prepare(settings)?;
    // The pages of a tmpfs cannot be evicted.
    if settings.owns_emulated_host && !settings.cold_cache {
        build.step("copying the programs and the template to memory");
        staging::stage(settings)?;
    }
    let field = Field::new(settings, build)?;
    build.step("hashing what is measured");
    let (context, mut samples) = (host::describe(&field)?, Vec::new());
    for suite in &settings.suites {
        if !samples.is_empty() {
            keep(&Report::new(context.clone(), samples.clone()).unfinished());
        }
        samples.extend(match suite {
            Suite::Boot => latency::boot(&field)?,
            Suite::Clone => [latency::clone(&field)?, load::measure(&field)?].concat(),
            Suite::Exec => [latency::exec(&field)?, transfer::over_vsock(&field)?].concat(),
            Suite::Density => density::measure(&field)?,
            Suite::Fork => fork::measure(&field)?,
            Suite::Fs => fs::measure(&field)?,
            Suite::Egress => egress::measure(&field)?,
            Suite::Service => service::measure(&field)?,
            Suite::Gateway => gateway::measure(&field)?,
            Suite::Api => api::measure(&field)?,
            Suite::Block => block::measure(&field)?,
            Suite::Network => network::measure(&field)?,
        });
    }
    Ok(Report::new(context, samples))
}
