//! What a recipe starts from: its base's layers and settings, and a kernel.

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use keiki_oci::Source;
use keiki_recipe::{Base, Recipe, Settings};
use keiki_rootfs::{LayerId, Memo, Stock, Store};
use serde::{Deserialize, Serialize};

use super::label::Label;
use super::{Cache, Payer, kernel};
use crate::template::{Kernel, Manifest, Traits};
use crate::{Build, Error, Home, Machine, Result, Template};

/// A recipe's base and kernel, present in a home. It can be serialised for another process there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Foundation {
    pub(super) layers: Vec<LayerId>,
    pub(super) settings: Settings,
    pub(super) traits: Traits,
    pub(super) kernel: Kernel,
    #[serde(skip)]
    pub(super) payer: Option<Charged>,
}

#[derive(Clone)]
pub(super) struct Charged(pub(super) Arc<dyn Payer>);

impl fmt::Debug for Charged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name())
    }
}

/// A base alone.
#[derive(Default)]
struct Ground {
    layers: Vec<LayerId>,
    settings: Settings,
    traits: Traits,
    /// The layer that holds the kernel of a pushed template.
    kernel: Option<LayerId>,
}

impl Foundation {
    /// Says what is wrong with `recipe`, as far as that can be told without fetching anything.
    pub fn check(recipe: &Recipe) -> Result<()> {
        if let Base::Stock(name) = &recipe.base {
            keiki_rootfs::stock_key(name)?;
        }
        Traits::default().with(recipe).machine().check()
    }

    /// Downloads, imports or builds the base and the kernel. With [`Cache::Use`], a registry is not
    /// asked about a reference that has been fetched before.
    pub fn fetch(home: &Home, recipe: &Recipe, cache: Cache, build: &Build<'_>) -> Result<Self> {
        Self::check(recipe)?;
        let _hold = home.hold_images()?;
        let ground = Ground::fetch(&home.images(), recipe, cache, build);
        let ground = ground.map_err(|error| match recipe.base_place() {
            place if place.is_in_a_file() => error.at(place),
            _ => error,
        })?;
        Self::on(ground, home, recipe, build)
    }

    /// The same for an OCI image alone. A stranger may have made it, so what its label says of a
    /// machine, a kernel or a start command is not heeded.
    pub fn fetch_image(
        home: &Home,
        reference: &str,
        cache: Cache,
        build: &Build<'_>,
    ) -> Result<Self> {
        let (_hold, recipe) = (
            home.hold_images()?,
            Recipe::new(Base::Image(reference.into())),
        );
        let Ground {
            layers, settings, ..
        } = Ground::fetch(&home.images(), &recipe, cache, build)?;
        Self::on(
            Ground {
                layers,
                settings,
                ..Ground::default()
            },
            home,
            &recipe,
            build,
        )
    }

    /// All that `template` is, to build further on.
    pub fn of(template: &Template) -> Result<Self> {
        let Manifest {
            root,
            kernel,
            traits,
            ..
        } = template.manifest.clone();
        Ok(Self {
            layers: root.image(&template.home)?.layers().into(),
            settings: root.settings,
            traits,
            kernel,
            payer: None,
        })
    }

    /// The same, on which each build is `payer`'s.
    #[must_use]
    #[doc(hidden)]
    pub fn charged_to(mut self, payer: Arc<dyn Payer>) -> Self {
        self.payer = Some(Charged(payer));
        self
    }

    fn on(ground: Ground, home: &Home, recipe: &Recipe, build: &Build<'_>) -> Result<Self> {
        ground.traits.with(recipe).machine().check()?;
        // A mistake in the steps is quicker to find than a kernel is to build.
        recipe.plan(ground.settings.clone())?;
        Ok(Self {
            kernel: kernel::provide(home, recipe, ground.kernel, build)?,
            layers: ground.layers,
            settings: ground.settings,
            traits: ground.traits,
            payer: None,
        })
    }

    /// The machine of the template that `recipe` makes of this.
    pub fn machine(&self, recipe: &Recipe) -> Machine {
        self.traits.with(recipe).machine()
    }
}

impl Ground {
    fn fetch(store: &Store, recipe: &Recipe, cache: Cache, build: &Build<'_>) -> Result<Self> {
        Ok(match &recipe.base {
            Base::Stock(name) => Self::stock(keiki_rootfs::build_stock(name, store, build)?),
            Base::Debian { suite, packages } => {
                let suite = suite.as_deref().unwrap_or(keiki_rootfs::SUITE);
                Self::stock(keiki_rootfs::build_debian(suite, packages, store, build)?)
            }
            Base::Image(text) => {
                Self::image(store, &Source::parse(text, &recipe.context)?, cache, build)?
            }
            Base::Root(path) => Self {
                layers: vec![import_root(store, &recipe.context.join(path), build)?],
                ..Self::default()
            },
            Base::Scratch => Self::default(),
            other => return Err(Error::Invalid(format!("cannot build on {other:?}"))),
        })
    }

    fn stock(stock: Stock) -> Self {
        let env = stock
            .env
            .iter()
            .map(|(name, value)| format!("{name}={value}"));
        Self {
            layers: stock.layers,
            settings: Settings {
                env: env.collect(),
                user: stock.user,
                ..Settings::default()
            },
            traits: Traits {
                language: stock.language.and_then(|it| it.parse().ok()),
                preload: stock.preload,
                rehearsals: stock.rehearsals,
                ..Traits::default()
            },
            kernel: None,
        }
    }

    fn image(store: &Store, source: &Source, cache: Cache, build: &Build<'_>) -> Result<Self> {
        let key = format!("image {source}");
        // Files may have changed, and are quick to look at.
        let is_lasting = matches!(source, Source::Registry(_));
        let known = store
            .recall(&key)
            .filter(|_| is_lasting && cache == Cache::Use);
        let known = known.and_then(|it| Some((it.layers, serde_json::from_str(&it.note).ok()?)));
        let (mut layers, config): (_, keiki_oci::Config) = match known {
            Some(known) => known,
            None => {
                let image = source.open(build)?;
                let layers = image
                    .layers
                    .iter()
                    .map(|it| import_layer(store, &image, it, build));
                let memo = Memo {
                    layers: layers.collect::<Result<_>>()?,
                    note: serde_json::json!(image.config).to_string(),
                };
                if is_lasting {
                    store.remember(&key, &memo)?;
                }
                (memo.layers, image.config)
            }
        };
        let label = Label::read(&config, source)?;
        Ok(Self {
            kernel: layers.pop_if(|_| label.has_kernel),
            layers,
            traits: label.traits,
            settings: Settings {
                env: config.env,
                user: config.user,
                workdir: config.working_dir,
                entrypoint: config.entrypoint,
                cmd: config.cmd,
                shell: config.shell,
            },
        })
    }
}

fn import_layer(
    store: &Store,
    image: &keiki_oci::Image,
    layer: &keiki_oci::Layer,
    build: &Build<'_>,
) -> Result<LayerId> {
    let key = format!("blob {}", layer.digest);
    if let Some(id) = store.recall(&key).and_then(|mut memo| memo.layers.pop()) {
        return Ok(id);
    }
    let id = store.import_verified(&mut image.read(layer, build)?, build)?;
    remember_layer(store, &key, id)
}

pub(super) fn remember_layer(store: &Store, key: &str, id: LayerId) -> Result<LayerId> {
    let (layers, note) = (vec![id.clone()], String::new());
    Ok(store.remember(key, &Memo { layers, note }).map(|()| id)?)
}

fn import_root(store: &Store, path: &Path, build: &Build<'_>) -> Result<LayerId> {
    build.step("importing the root");
    if path.is_dir() {
        return Ok(store.import_directory(path, build)?);
    }
    let mut archive = File::open(path).map_err(Error::file("open", path))?;
    Ok(store.import(&mut archive, build)?)
}
