//! The metadata itself. It is no part of a snapshot.

use serde_json::{Value, json};

use crate::error::{Fault, Result, refuse};

pub(crate) struct Store {
    value: Option<Value>,
    /// On its size as compact JSON.
    limit: usize,
}

impl Store {
    pub(crate) fn new(limit: usize) -> Self {
        Self { value: None, limit }
    }

    pub(crate) fn put(&mut self, value: Value) -> Result<()> {
        let size = value.to_string().len();
        if size > self.limit {
            return Err(Fault::TooLarge {
                size,
                limit: self.limit,
            });
        }
        self.value = Some(value);
        Ok(())
    }

    /// By RFC 7396.
    pub(crate) fn patch(&mut self, patch: &Value) -> Result<()> {
        let Some(mut value) = self.value.clone() else {
            refuse!("there is no metadata to patch; PUT some first");
        };
        json_patch::merge(&mut value, patch);
        self.put(value)
    }

    pub(crate) fn whole(&self) -> Value {
        self.value
            .clone()
            .filter(|it| !it.is_null())
            .unwrap_or(json!({}))
    }

    /// What a JSON pointer leads to.
    pub(super) fn find(&self, pointer: &str) -> Option<&Value> {
        self.value.as_ref().unwrap_or(&Value::Null).pointer(pointer)
    }
}
