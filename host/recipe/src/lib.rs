//! Reads a TOML recipe or a Dockerfile into the steps that build a template.
//!
//! Both formats, and the command line's flags, become one list of instructions in a [`Recipe`].
//! Variables depend on the base image, so [`Recipe::plan`] is a second pass, made once that image is
//! known. Each pass finds every mistake that it can, since the next is slower to reach. Nothing
//! here runs a program or writes a file. `docs/recipes.md` is the manual.

#![forbid(unsafe_code)]

mod copy;
mod directive;
mod dockerfile;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod instruction;
mod limits;
mod pattern;
mod plan;
mod recipe;
#[cfg(test)]
mod tests;
mod text;
mod toml_file;
mod variables;
mod word;

pub use copy::Copy;
pub use directive::Directive;
pub use error::{Error, Place, Result};
pub use plan::{Action, Plan, Settings, Step};
pub use recipe::{Base, Language, ReadOptions, Ready, Recipe, Start};
