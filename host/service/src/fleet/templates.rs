//! Whose each template is. The operator's are everybody's, and a tenant's own go before them.

use keiki_sandbox::Template;
use sha2::{Digest, Sha256};

use super::Fleet;
use crate::error::{Refusal, Reply};
use crate::lock;
use crate::record::TemplateRecord;
use crate::store::Kind;
use crate::token;

/// Begins the names that tenants' templates have in the home.
pub(crate) const TENANTS_PREFIX: &str = "tenant.";

/// For `NAME` or `NAME:TAG`.
pub(crate) fn template_id(tenant: &str, name: &str) -> String {
    let name = name.strip_suffix(":default").unwrap_or(name);
    token::hex(Sha256::digest(format!("{tenant}/{name}")).split_at(16).0)
}

pub(crate) fn home_name(id: &str) -> String {
    format!("{TENANTS_PREFIX}{id}")
}

impl Fleet {
    /// By its id or its name.
    pub(crate) fn find_template(&self, tenant: &str, wanted: &str) -> Option<TemplateRecord> {
        let all = lock(&self.templates);
        let by_id = all.get(wanted).filter(|it| it.tenant == tenant);
        by_id
            .or_else(|| all.get(&template_id(tenant, wanted)))
            .cloned()
    }

    /// The name in the home of what the tenant calls `wanted`. It need not be there.
    pub(crate) fn locate(&self, tenant: &str, wanted: &str) -> Reply<String> {
        match self.find_template(tenant, wanted) {
            Some(own) => Ok(home_name(&own.id)),
            None if !wanted.starts_with(TENANTS_PREFIX) && Template::check_name(wanted).is_ok() => {
                Ok(wanted.into())
            }
            None => Err(keiki_sandbox::Error::UnknownTemplate(wanted.into()).into()),
        }
    }

    /// On one node of several, a tenant's name must not hide a template that the others would use.
    pub(crate) fn check_unshared(&self, name: &str) -> Reply<()> {
        match self.settings.node.is_some()
            && !name.starts_with(TENANTS_PREFIX)
            && Template::open(&self.settings.home, name).is_ok()
        {
            true => Err(Refusal::bad(format_args!(
                "name: {name:?} is a template of the operator's"
            ))),
            false => Ok(()),
        }
    }

    pub(crate) fn add_template(&self, template: &Template, record: TemplateRecord) -> Reply<()> {
        const MAX_TEMPLATES: usize = 1000;
        let mut all = lock(&self.templates);
        let others = all
            .values()
            .filter(|it| it.tenant == record.tenant && it.id != record.id);
        if others.count() >= MAX_TEMPLATES {
            return Err(Refusal::too_many(format_args!(
                "the quota is {MAX_TEMPLATES} templates"
            )));
        }
        self.store.put(Kind::Template, &record.id, &record)?;
        all.insert(record.id.clone(), record);
        drop(all);
        template.store()?;
        Ok(self.store.sync()?)
    }

    pub(crate) fn remove_template(&self, record: &TemplateRecord) -> Reply<()> {
        let name = home_name(&record.id);
        self.store.remove(Kind::Template, &record.id)?;
        lock(&self.templates).remove(&record.id);
        self.depot.give_up(&name);
        Ok(Template::remove(&self.settings.home, &name)?)
    }
}
