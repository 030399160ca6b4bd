//! A template's root image, and how programs run in it. A snapshot carries this too.

use std::fs::File;
use std::path::{Path, PathBuf};

use keiki_recipe::Settings;
use keiki_rootfs::{Image, ImageId};
use keiki_workspace::Owner;
use serde::{Deserialize, Serialize};

use crate::layout::Layout;
use crate::{Home, Language, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Root {
    pub(crate) image: ImageId,
    pub(crate) settings: Settings,
    /// The id and the group of the settings' user.
    pub(crate) ids: (u32, u32),
    /// That of code which names none.
    pub(crate) language: Language,
    /// If that language's interpreter is warm, a cell that stands for the first cell of any sandbox.
    /// It is run before the freeze, to record the working set, and in each clone of a pool.
    pub(crate) rehearsal: Option<String>,
    /// The directory of the image that is the workspace of a sandbox which is given none.
    pub(crate) seed: Option<PathBuf>,
}

impl Root {
    pub(crate) fn image(&self, home: &Home) -> Result<Image> {
        Ok(home.images().image(&self.image)?)
    }

    /// The image's pieces, unless they have been altered: a saved guest has cached some.
    pub(crate) fn open_image(&self, home: &Home) -> Result<Vec<File>> {
        Ok(self.image(home)?.open()?)
    }

    pub(crate) fn keep_image(&self, home: &Home) -> Result<()> {
        Ok(self.image(home)?.pin()?)
    }

    /// Whom the guest sees as the owner of the workspace's files.
    pub(crate) fn owner(&self) -> Owner {
        let (uid, gid) = self.ids;
        Owner { uid, gid }
    }

    pub(crate) fn env(&self) -> Vec<Vec<u8>> {
        self.settings
            .env
            .iter()
            .map(|it| it.clone().into())
            .collect()
    }

    pub(crate) fn workdir(&self) -> Option<&Path> {
        Some(Path::new(&self.settings.workdir)).filter(|it| it.is_absolute())
    }

    /// Where jobs start, unless that is the guest's own default. It is the image's directory, but
    /// a workspace that has been given files comes before one that lies outside it.
    pub(crate) fn directory<'a>(&'a self, layout: &'a Layout) -> Option<&'a Path> {
        let is_given = layout.directory.is_some() || layout.chosen_path().is_some();
        let is_seeded = self.seed.as_deref() == Some(layout.path());
        let workdir = self.workdir();
        let workdir =
            workdir.filter(|it| !is_given || (is_seeded && it.starts_with(layout.path())));
        workdir.or(layout.chosen_path())
    }
}
