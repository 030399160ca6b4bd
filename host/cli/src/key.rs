//! `keiki key`.

use std::io::{self, Write};

use anyhow::Result;
use keiki_sandbox::Home;
use keiki_service::Keys;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a key, and print it; it cannot be shown again
    Create {
        /// Whose it is; a tenant sees nothing of another's
        tenant: String,
    },
    /// List the keys
    #[command(visible_alias = "ls")]
    List,
    /// Remove a key; a running service refuses it within a second
    Revoke {
        /// Its id in the list
        id: String,
    },
}

pub(crate) fn main(command: &Command) -> Result<u8> {
    let (keys, mut output) = (Keys::new(&Home::from_env()?), io::stdout());
    match command {
        Command::Create { tenant } => writeln!(output, "{}", keys.create(tenant)?)?,
        Command::Revoke { id } => keys.revoke(id)?,
        Command::List => {
            writeln!(output, "ID            CREATED               TENANT")?;
            for key in keys.list()? {
                let created = humantime::format_rfc3339_seconds(key.created.into());
                writeln!(output, "{}  {created}  {}", key.id, key.tenant)?;
            }
        }
    }
    Ok(0)
}
