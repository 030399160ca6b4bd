//! Fills in what a recipe leaves to the finished image: its user's ids, language and workspace.

use std::path::Path;

use keiki_recipe::{Language as Asked, Settings};
use keiki_rootfs::{Image, Kind, Memo, Tree};
use serde::{Deserialize, Serialize};

use crate::layout::DEFAULT_PATH;
use crate::template::Manifest;
use crate::{Build, Error, Home, Language, Result};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_TABLE_BYTES: u64 = 16 << 20;

/// What takes a reading of the image's whole tree to find, and so is remembered.
#[derive(Serialize, Deserialize)]
struct Findings {
    ids: (u32, u32),
    language: Option<Language>,
    has_workspace: bool,
}

pub(super) fn complete(
    manifest: &mut Manifest,
    image: &Image,
    home: &Home,
    build: &Build<'_>,
) -> Result<()> {
    let Manifest { root, traits, .. } = manifest;
    let found = Findings::of(image, &root.settings, home)?;
    let warm = match traits.language {
        Some(Asked::Python) => Some(Language::Python),
        Some(Asked::JavaScript) => Some(Language::JavaScript),
        Some(_) => None,
        None => found.language,
    };
    if warm.is_none() && !traits.preload.is_empty() {
        return Err(Error::Invalid(
            "there are modules to preload, and no interpreter to load them: the template needs \
             python3 or node"
                .into(),
        ));
    }
    root.ids = found.ids;
    root.language = warm.or(found.language).unwrap_or(Language::Python);
    root.rehearsal = warm.map(|language| {
        let own = (traits.rehearsals.iter()).filter(|(module, _)| traits.preload.contains(module));
        let cells = [language.plain_cell()]
            .into_iter()
            .chain(own.map(|it| &*it.1));
        Vec::from_iter(cells).join("\n")
    });
    // The empty workspace would hide those files.
    root.seed = (traits.workspace.clone()).or(found.has_workspace.then(|| DEFAULT_PATH.into()));
    if let Some(seed) = &root.seed {
        crate::layout::in_guest(seed)?;
        image.extract(seed, build)?;
    }
    Ok(())
}

impl Findings {
    fn of(image: &Image, settings: &Settings, home: &Home) -> Result<Self> {
        let search = settings
            .env
            .iter()
            .rev()
            .find_map(|it| it.strip_prefix("PATH="));
        let (search, user) = (search.unwrap_or(SEARCH_PATH), &settings.user);
        let (store, key) = (
            home.images(),
            format!("survey of {}: {:?}", image.id(), (search, user)),
        );
        if let Some(known) = store
            .recall(&key)
            .and_then(|it| serde_json::from_str(&it.note).ok())
        {
            return Ok(known);
        }
        let tree = image.tree()?;
        let is_there = |language: &Language| {
            let mut places = search
                .split(':')
                .map(|it| Path::new(it).join(language.program()));
            places.any(|it| tree.kind(&it) == Some(Kind::File))
        };
        let workspace = Path::new(DEFAULT_PATH);
        let found = Self {
            ids: ids(&tree, user)?,
            language: Language::ALL.into_iter().find(is_there),
            has_workspace: tree.kind(workspace) == Some(Kind::Directory)
                && !tree.is_empty(workspace),
        };
        let (layers, note) = (image.layers().into(), serde_json::json!(found).to_string());
        Ok(store
            .remember(&key, &Memo { layers, note })
            .map(|()| found)?)
    }
}

fn ids(tree: &Tree, user: &str) -> Result<(u32, u32)> {
    let table = |path: &str| {
        let bytes = tree
            .read(path.as_ref(), MAX_TABLE_BYTES)?
            .unwrap_or_default();
        Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
    };
    let account =
        keiki_protocol::Account::resolve(user, &table("/etc/passwd")?, &table("/etc/group")?);
    let account = account.map_err(|problem| Error::Invalid(problem.to_string()))?;
    Ok((account.uid, account.gid))
}
