//! Decides where a command runs: on this machine's KVM, or in the emulated host.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Kvm, is_inside, probe};

/// The user's wish, as `--host` and `KEIKI_HOST` spell it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// This machine's KVM, or the emulated host if the machine has no usable one.
    #[default]
    Auto,
    /// This machine's KVM, or an error.
    Kvm,
    /// The emulated host, whatever the machine has.
    Emulated,
}

/// Where a command is to run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Placement {
    /// In this process, on `/dev/kvm`.
    Here,
    /// In the emulated host.
    Emulate {
        /// What is wrong with KVM, or `None` if the user asked for emulation.
        because: Option<Kvm>,
    },
}

/// Turns a wish into a place. Inside the emulated host, that is always [`Placement::Here`].
///
/// A KVM that lacks only permission is an error even for [`Choice::Auto`]: it is one command away,
/// and many times faster.
pub fn choose(choice: Choice) -> Result<Placement, Error> {
    if is_inside() {
        return Ok(Placement::Here);
    }
    place(choice, probe)
}

fn place(choice: Choice, probe: impl FnOnce() -> Kvm) -> Result<Placement, Error> {
    if choice == Choice::Emulated {
        return Ok(Placement::Emulate { because: None });
    }
    match (choice, probe()) {
        (_, Kvm::Usable) => Ok(Placement::Here),
        (Choice::Kvm, kvm) | (_, kvm @ Kvm::Denied { .. }) => Err(Error::NoKvm(kvm)),
        (_, kvm) => Ok(Placement::Emulate { because: Some(kvm) }),
    }
}

impl Choice {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Emulated => "emulated",
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Choice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        [Self::Auto, Self::Kvm, Self::Emulated]
            .into_iter()
            .find(|choice| choice.name() == text)
            .ok_or_else(|| Error::UnknownChoice(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MISSING: Kvm = Kvm::Missing { extension: None };

    #[test]
    fn auto_prefers_kvm_and_falls_back_with_the_reason() {
        assert_eq!(
            place(Choice::Auto, || Kvm::Usable).unwrap(),
            Placement::Here
        );
        let because = Some(MISSING);
        assert_eq!(
            place(Choice::Auto, || MISSING).unwrap(),
            Placement::Emulate { because }
        );
    }

    #[test]
    fn a_missing_permission_gives_the_fix_and_no_fallback() {
        let group = Some("kvm".to_owned());
        let error = place(Choice::Auto, || Kvm::Denied { group }).unwrap_err();
        assert!(error.to_string().contains("usermod -aG kvm"));
    }

    #[test]
    fn an_explicit_choice_is_obeyed_or_refused() {
        assert!(place(Choice::Kvm, || MISSING).is_err());
        let placement = place(Choice::Emulated, || Kvm::Usable).unwrap();
        assert_eq!(placement, Placement::Emulate { because: None });
    }

    #[test]
    fn choices_are_read_as_they_are_written() {
        for name in ["auto", "kvm", "emulated"] {
            assert_eq!(name.parse::<Choice>().unwrap().to_string(), name);
        }
        assert!("qemu".parse::<Choice>().is_err());
    }
}
