//! The metadata service: JSON that the host puts in a [`Store`], and that the guest reads over HTTP
//! from a link-local address. Its frames never leave the monitor.

mod service;
mod station;
mod store;
mod tcp;

pub(crate) use self::service::Service;
pub(crate) use self::station::Station;
pub(crate) use self::store::Store;
