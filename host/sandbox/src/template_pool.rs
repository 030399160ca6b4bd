//! A pool that follows a template through its rebuilds.

use std::fs;
use std::sync::{Arc, Mutex, PoisonError};

use crate::template::manifest_path;
use crate::{Build, Error, Home, Options, Pool, Result, Sandbox, Template};

/// A [`Pool`] of clones of whatever a template is at the time of each claim.
pub struct TemplatePool {
    home: Home,
    name: String,
    size: usize,
    /// With the bytes of the manifest that it was made from.
    current: Mutex<Option<(Vec<u8>, Arc<Pool>)>>,
}

impl TemplatePool {
    /// Starts to fill a pool of `size` clones of the template `name`, with its own machine.
    pub fn new(home: &Home, name: &str, size: usize) -> Result<Self> {
        let this = Self {
            home: home.clone(),
            name: name.into(),
            size,
            current: Mutex::default(),
        };
        this.pool().map(|_| this)
    }

    /// As [`Pool::claim`]. The first claim after a rebuild waits for the new warm snapshot.
    pub fn claim(&self, options: &Options) -> Result<Sandbox> {
        self.pool()?.claim(options)
    }

    /// The pool of the template as it is now.
    pub fn pool(&self) -> Result<Arc<Pool>> {
        let path = manifest_path(&self.home, &self.name)?;
        let mut current = self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let manifest = fs::read(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Error::UnknownTemplate(self.name.clone()),
            _ => Error::file("read", &path)(error),
        })?;
        if let Some((_, pool)) = current.as_ref().filter(|it| it.0 == manifest) {
            return Ok(pool.clone());
        }
        // If it is rebuilt once more meanwhile, the next claim finds the bytes out of date.
        let template = Template::open(&self.home, &self.name)?;
        let snapshot = template.warm(&template.machine(), &Build::unattended())?;
        let pool = Arc::new(Pool::new(snapshot, self.size)?);
        *current = Some((manifest, pool.clone()));
        Ok(pool)
    }
}
