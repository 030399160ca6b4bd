//! A template as E2B's SDKs describe one, and its recipe.

use std::path::PathBuf;

use keiki_oci::Reference;
use keiki_sandbox::recipe::{Base, Directive, Ready, Start};
use keiki_sandbox::{Build, Cache, Foundation, Recipe, Template};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::Order;
use crate::error::{Refusal, Reply, with_causes};
use crate::fleet::Fleet;
use crate::lock;

/// E2B's own images, and the templates that take their place.
const STAND_INS: [(&str, &str); 2] = [
    ("e2bdev/base", "base"),
    ("e2bdev/code-interpreter", "code-interpreter-v1"),
];
/// The account that the SDKs expect in any image, and that steps run as unless they say otherwise.
const USER: &str = "user";
const ADD_USER: &str = "id user >/dev/null 2>&1 || useradd -m -s /bin/bash user || adduser -D user";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<IgnoredAny>,
    force: Option<bool>,
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Step {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

enum Origin<'a> {
    Template(&'a str),
    Image(Reference),
}

impl Plan {
    /// Of variables it has only the names, as the record of a command has.
    pub(super) fn for_the_record(&self) -> Value {
        let step = |it: &Step| {
            let args = it
                .args
                .iter()
                .step_by(if it.r#type == "ENV" { 2 } else { 1 });
            json!([it.r#type, Vec::from_iter(args)])
        };
        json!({
            "from": self.from_template.as_ref().or(self.from_image.as_ref()),
            "steps": Value::from_iter(self.steps.iter().map(step)),
            "start": self.start_cmd,
            "ready": self.ready_cmd,
        })
    }

    pub(super) fn is_forced(&self) -> bool {
        self.force == Some(true) || self.steps.iter().any(|it| it.force == Some(true))
    }

    pub(super) fn recipe(&self, order: &Order, fleet: &Fleet) -> Reply<Recipe> {
        let files = lock(&order.files);
        let mut recipe = self.translate(&fleet.settings.registries, |hash| {
            Some(files.get(hash)?.name.clone())
        })?;
        recipe.context = fleet.stage_of(&order.tenant);
        Ok(recipe)
    }

    /// With the files that the tenant need not pay for.
    pub(super) fn foundation(
        &self,
        tenant: &str,
        fleet: &Fleet,
        build: &Build<'_>,
    ) -> Reply<(Foundation, Vec<PathBuf>)> {
        let home = &fleet.settings.home;
        match self.origin(&fleet.settings.registries)? {
            Origin::Template(name) => {
                let template = Template::open(home, &fleet.locate(tenant, name)?)?;
                Ok((Foundation::of(&template)?, template.files()?))
            }
            Origin::Image(reference) => {
                let cache = if self.force == Some(true) {
                    Cache::Refresh
                } else {
                    Cache::Use
                };
                let fetched =
                    Foundation::fetch_image(home, &format!("docker://{reference}"), cache, build);
                Ok((
                    fetched.map_err(|why| Refusal::bad(with_causes(&why)))?,
                    Vec::new(),
                ))
            }
        }
    }

    fn origin(&self, registries: &[String]) -> Reply<Origin<'_>> {
        let image = match (&self.from_template, &self.from_image) {
            _ if self.from_image_registry.is_some() => {
                return Err(Refusal::unserved("the field fromImageRegistry"));
            }
            (Some(name), None) => return Ok(Origin::Template(name)),
            (None, Some(image)) => image,
            _ => return Err(Refusal::bad("expected either fromImage or fromTemplate")),
        };
        let bare = image.strip_suffix(":latest").unwrap_or(image);
        if let Some((_, name)) = STAND_INS.iter().find(|it| it.0 == bare) {
            return Ok(Origin::Template(name));
        }
        let reference: Reference = image
            .parse()
            .map_err(|why| Refusal::bad(format_args!("fromImage: {why}")))?;
        match reference.registry() {
            listed if registries.iter().any(|it| it == listed) => Ok(Origin::Image(reference)),
            other => Err(Refusal::forbidden(format_args!(
                "fromImage: its registry is not listed; the operator's --registry {other} would admit it"
            ))),
        }
    }

    /// `staged` gives the directory of the context in which an upload is.
    pub(crate) fn translate(
        &self,
        registries: &[String],
        staged: impl Fn(&str) -> Option<String>,
    ) -> Reply<Recipe> {
        let (mut recipe, mut user) = (Recipe::new(Base::Scratch), USER);
        let mut opening = vec![Directive::User(USER)];
        match self.origin(registries)? {
            Origin::Image(_) => {
                opening.insert(0, Directive::Run(&["/bin/sh", "-c", ADD_USER], Some("0")));
                opening.push(Directive::Workdir("/home/user"));
            }
            // Another template keeps its own directory.
            Origin::Template(name) if Template::STOCK.contains(&name) => {
                opening.push(Directive::Workdir("/home/user"))
            }
            Origin::Template(_) => {}
        }
        (opening.into_iter().try_for_each(|it| recipe.add(it))).map_err(Refusal::bad)?;
        for (index, step) in self.steps.iter().enumerate() {
            (step.add_to(&mut recipe, &mut user, &staged))
                .map_err(|why| Refusal::bad(format_args!("steps[{index}]: {why}")))?;
        }
        let in_shell = |text: &String| ["/bin/bash", "-c", text].map(String::from).into();
        let ready = self.ready_cmd.as_ref().map(in_shell).map(Ready::Command);
        let start = self
            .start_cmd
            .clone()
            .or(ready.as_ref().map(|_| ":".into()));
        recipe.start = start.map(|it| {
            let mut start = Start::new(in_shell(&it));
            start.ready = ready;
            start
        });
        Ok(recipe)
    }
}

impl Step {
    fn add_to<'a>(
        &'a self,
        recipe: &mut Recipe,
        user: &mut &'a str,
        staged: impl Fn(&str) -> Option<String>,
    ) -> Result<(), String> {
        let args = Vec::from_iter(self.args.iter().map(String::as_str));
        let optional = |index: usize| args.get(index).copied().filter(|it| !it.is_empty());
        if args.iter().any(|it| it.contains('\0')) {
            return Err("an argument has a NUL".into());
        }
        match (&*self.r#type, &*args) {
            ("RUN", [command, ..]) => {
                recipe.add(Directive::Run(&["/bin/bash", "-c", command], optional(1)))
            }
            ("WORKDIR", [path]) => recipe.add(Directive::Workdir(path)),
            ("USER", [name, ..]) => {
                *user = name;
                recipe.add(Directive::User(name))
            }
            ("ENV", _) if args.len() % 2 == 0 => (args.as_chunks().0.iter())
                .try_for_each(|[name, value]| recipe.add(Directive::Env(name, value))),
            ("COPY", [pattern, to, ..]) => {
                let upload = self.files_hash.as_deref().and_then(staged);
                let (source, is_whole) = fixed_start(pattern);
                recipe.add(Directive::Copy {
                    source: &format!(
                        "{}/{source}",
                        upload.ok_or("its files have not been uploaded")?
                    ),
                    to: &if is_whole {
                        (*to).into()
                    } else {
                        format!("{to}/")
                    },
                    owner: optional(2).unwrap_or(user),
                    mode: optional(3),
                })
            }
            (other, _) => Err(format!(
                "{other:?} with {} arguments is no step",
                args.len()
            )),
        }
    }
}

/// An upload has only what its pattern matches, so all beneath the pattern's start is copied.
/// Also returns whether that is all of the pattern.
fn fixed_start(pattern: &str) -> (String, bool) {
    let names = Vec::from_iter(pattern.split('/'));
    let fixed = Vec::from_iter(
        names
            .iter()
            .copied()
            .take_while(|it| !it.contains(['*', '?', '[', '{', '\\'])),
    );
    (fixed.join("/"), fixed.len() == names.len())
}
