//! One step of a recipe: boot the image so far, do the work, and keep the changes as a layer.
//!
//! Nothing of a step runs on the host. The layer comes from a guest, and is imported as any
//! stranger's archive is.

use std::path::Path;

use keiki_recipe::{Action, Step};
use keiki_rootfs::{Image, Kind, LayerId};

use super::foundation::remember_layer;
use super::{Cache, Payer};
use crate::{Build, Error, Network, Result, Sandbox, Template};

/// What one step may write. The disk is sparse.
const DISK_BYTES: u64 = 64 << 30;
const MIN_DISK_BYTES: u64 = 256 << 20;
const ROOT: &str = "0:0";

/// Returns the layer to lay over `image`, which is the template's, if the step needs one.
pub(super) fn perform(
    template: &Template,
    image: &Image,
    step: &Step,
    (cache, payer): (Cache, Option<&dyn Payer>),
    network: &Network,
    build: &Build<'_>,
) -> Result<Option<LayerId>> {
    let store = template.home.images();
    let is_directory =
        |path: &Path| Ok::<_, Error>(image.tree()?.kind(path) == Some(Kind::Directory));
    let inputs = match &step.action {
        Action::Run {
            argv,
            env,
            user,
            workdir,
        } => format!("run {:?}", (argv, env, user, workdir)),
        Action::Directory { path, .. } if is_directory(path.as_ref())? => return Ok(None),
        Action::Directory { path, owner } => format!("directory {:?}", (path, owner)),
        Action::Copy(copy) => format!("copy {}", copy.digest()?),
    };
    // A layer can hold what its step made at random, such as a private key.
    let owner = payer
        .map(|it| format!(" for {:?}", it.name()))
        .unwrap_or_default();
    let key = format!("step{owner} on {}: {inputs}", image.id());
    let known = store.recall(&key).filter(|_| cache == Cache::Use);
    if let Some(layer) = known.and_then(|mut memo| memo.layers.pop()) {
        return Ok(Some(layer));
    }

    let work = || {
        let mut machine = template.machine();
        machine.disk_bytes = Some(machine.disk_bytes.unwrap_or(0).max(DISK_BYTES));
        let mut limits = store.limits();
        if let Some(room) = payer.map(Payer::room).transpose()? {
            machine.disk_bytes = machine
                .disk_bytes
                .min(Some((room >> 20 << 20).max(MIN_DISK_BYTES)));
            limits.bytes = limits.bytes.min(room);
        }
        machine.kernel_args += " keiki.build";
        let mut sandbox = template.boot(&machine, build)?;
        let mut files = sandbox.files().user(ROOT);
        match &step.action {
            Action::Run {
                argv,
                env,
                user,
                workdir,
            } => {
                files.make_directory(workdir)?;
                sandbox.set_network(network)?;
                sandbox.offer_network(&Default::default())?;
                run(&mut sandbox, argv, env, user, workdir, build)?;
            }
            Action::Directory { path, owner } => files.owner(owner).make_directory(path)?,
            Action::Copy(copy) => {
                let mut files = files.owner(copy.owner());
                let into_directory = is_directory(copy.destination())?;
                files.make_directory(copy.directory())?;
                let mut archive = files.unpack("/")?;
                let written = copy.write_tar(into_directory, &mut archive);
                // If the guest has given up, its reason is the better one.
                archive.finish().and(Ok(written?))?;
            }
        }
        Ok((store.clone().with_limits(limits))
            .import(&mut sandbox.files().user(ROOT).export()?, build)?)
    };
    let layer = work().map_err(|error: Error| error.at(&step.place))?;
    remember_layer(&store, &key, layer).map(Some)
}

fn run(
    sandbox: &mut Sandbox,
    argv: &[String],
    env: &[String],
    user: &str,
    workdir: &str,
    build: &Build<'_>,
) -> Result<()> {
    // The template's own settings are those after its last step.
    let exec = keiki_protocol::Exec {
        argv: argv.iter().map(|it| it.clone().into()).collect(),
        env: env.iter().map(|it| it.clone().into()).collect(),
        directory: workdir.into(),
        user: user.into(),
        ..Default::default()
    };
    let id = sandbox.next_id();
    let mut request = keiki_protocol::Request::Exec(id, exec);
    sandbox.add_stand_ins(&mut request)?;
    sandbox.submit(id, &request, None, None)?;
    sandbox.await_success(id, "the command", build)
}
