//! Building a template from a recipe.
//!
//! There are two halves, since a host may have the network in one place and KVM in another.
//! Fetching the [`Foundation`] runs no guest, and building on it reaches only what a policy admits.

mod foundation;
mod kernel;
mod label;
mod steps;
mod survey;

use std::path::PathBuf;

use keiki_recipe::{Base, Recipe};
use keiki_rootfs::Image;
use keiki_toolchain::fingerprint;

pub use self::foundation::Foundation;
use crate::root::Root;
use crate::template::{FORMAT_VERSION, Manifest, Traits};
use crate::{Build, Home, Language, Network, Result, Template};

/// Whether a build believes what earlier ones have found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cache {
    /// It does.
    #[default]
    Use,
    /// It does the work again, and later builds believe that.
    Refresh,
}

/// Somebody who shares a home with others, and is charged for what its builds write.
pub trait Payer: Send + Sync {
    /// Its steps are cached apart from those of any other name.
    fn name(&self) -> &str;

    /// How many bytes its next step may write.
    fn room(&self) -> Result<u64>;

    /// Is told the files of the image so far, before the first step and after each.
    fn charge(&self, files: &[PathBuf]) -> Result<()>;
}

impl Template {
    /// Builds all that is not cached. Only a recipe with steps needs KVM for that. They have no
    /// network, which [`Foundation::build`] can give them.
    ///
    /// The template can be [warmed](Self::warm) to see that it works before it is
    /// [stored](Self::store).
    pub fn build(home: &Home, name: &str, recipe: &Recipe, build: &Build<'_>) -> Result<Self> {
        Self::check_name(name)?;
        let foundation = Foundation::fetch(home, recipe, Cache::Use, build)?;
        foundation.build(home, name, recipe, Cache::Use, &Network::default(), build)
    }
}

impl Foundation {
    /// Runs the steps of the `recipe` that this was fetched for, each in a machine of its own
    /// that has this `network`.
    pub fn build(
        &self,
        home: &Home,
        name: &str,
        recipe: &Recipe,
        cache: Cache,
        network: &Network,
        build: &Build<'_>,
    ) -> Result<Template> {
        Template::check_name(name)?;
        let _hold = home.hold_images()?;
        let (plan, mut layers) = (recipe.plan(self.settings.clone())?, self.layers.clone());
        let mut image = home.images().compose(&layers, build)?;
        let mut template = Template {
            home: home.clone(),
            name: name.into(),
            open_image: Default::default(),
            manifest: Manifest {
                version: FORMAT_VERSION,
                root: Root {
                    image: image.id().clone(),
                    settings: plan.settings,
                    ids: (0, 0),
                    language: Language::Python,
                    rehearsal: None,
                    seed: None,
                },
                kernel: self.kernel.clone(),
                traits: self.traits.with(recipe),
            },
        };
        let payer = self.payer.as_ref().map(|it| &*it.0);
        let charge = |image: &Image| payer.map_or(Ok(()), |it| it.charge(&image.files()));
        charge(&image)?;
        for (index, step) in plan.steps.iter().enumerate() {
            build.step(&format!(
                "step {} of {}: {}",
                index + 1,
                plan.steps.len(),
                step.title
            ));
            layers.extend(steps::perform(
                &template,
                &image,
                step,
                (cache, payer),
                network,
                build,
            )?);
            image = home.images().compose(&layers, build)?;
            charge(&image)?;
            template.manifest.root.image = image.id().clone();
        }
        survey::complete(&mut template.manifest, &image, home, build)?;
        template.open_image = image.open()?.into();
        Ok(template)
    }

    /// The image that this was [fetched](Self::fetch_image) for, as a template with no warm
    /// interpreter. It need not be stored to be used.
    pub fn as_it_is(&self, home: &Home, build: &Build<'_>) -> Result<Template> {
        let name = fingerprint([&*format!("{:?}", (&self.layers, &self.settings))]);
        let mut recipe = Recipe::new(Base::Scratch);
        recipe.language = Some(keiki_recipe::Language::None);
        self.build(
            home,
            &format!("image-{name}"),
            &recipe,
            Cache::Use,
            &Network::default(),
            build,
        )
    }
}

impl Traits {
    fn with(&self, recipe: &Recipe) -> Self {
        let is_same_language = recipe.language.is_none_or(|it| Some(it) == self.language);
        let inherited = Some(&self.preload).filter(|_| is_same_language);
        Self {
            language: recipe.language.or(self.language),
            preload: recipe
                .preload
                .as_ref()
                .or(inherited)
                .cloned()
                .unwrap_or_default(),
            rehearsals: self.rehearsals.clone(),
            start: recipe.start.clone().or_else(|| self.start.clone()),
            workspace: recipe
                .workspace_from
                .clone()
                .or_else(|| self.workspace.clone()),
            cpus: recipe.cpus.unwrap_or(self.cpus),
            memory_bytes: recipe.memory_bytes.unwrap_or(self.memory_bytes),
            disk_bytes: recipe.disk_bytes.or(self.disk_bytes),
            kernel_args: (recipe.kernel_args.as_ref().unwrap_or(&self.kernel_args)).clone(),
        }
    }
}
