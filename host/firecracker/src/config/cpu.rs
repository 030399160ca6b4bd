//! A custom CPU template.

use keiki_vmm::standalone::{Bits, CpuTemplate, LeafChange, Register};
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Cpu {
    #[serde(default)]
    kvm_capabilities: Vec<Capability>,
    #[serde(default)]
    cpuid_modifiers: Vec<Leaf>,
    #[serde(default)]
    msr_modifiers: Vec<Msr>,
}

// Published templates have comments in fields of their own, so these three let other fields pass.
#[derive(Deserialize)]
struct Leaf {
    leaf: Number,
    subleaf: Number,
    flags: u32,
    modifiers: Vec<Modifier>,
}

#[derive(Deserialize)]
struct Modifier {
    register: Register,
    bitmap: Bitmap<32>,
}

#[derive(Deserialize)]
struct Msr {
    addr: Number,
    bitmap: Bitmap<64>,
}

/// Its number, and whether it had a `!` before that.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Capability(u32, bool);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Number(u32);

/// For each bit, from the highest: `0`, `1`, or `x` to leave it.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Bitmap<const BITS: usize>(Bits);

impl TryFrom<String> for Capability {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let waived = text.strip_prefix('!');
        let number = waived.unwrap_or(&text).parse();
        number
            .map(|it| Self(it, waived.is_some()))
            .map_err(|_| format!("{text:?} is not a capability's number"))
    }
}

impl TryFrom<String> for Number {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let number = match text.split_at_checked(2) {
            Some(("0x", digits)) => u32::from_str_radix(digits, 16),
            Some(("0b", digits)) => u32::from_str_radix(digits, 2),
            _ => text.parse(),
        };
        number
            .map(Self)
            .map_err(|_| format!("{text:?} is not a 32-bit number"))
    }
}

impl<const BITS: usize> TryFrom<String> for Bitmap<BITS> {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let digits = text.strip_prefix("0b").unwrap_or(&text).replace('_', "");
        if digits.len() > BITS || digits.contains(|c| !matches!(c, '0' | '1' | 'x')) {
            return Err(format!(
                "{text:?} is not up to {BITS} of the digits 0, 1 and x"
            ));
        }
        Ok(Self(digits.chars().fold(Bits::default(), |bits, digit| {
            Bits {
                mask: bits.mask << 1 | u64::from(digit != 'x'),
                value: bits.value << 1 | u64::from(digit == '1'),
            }
        })))
    }
}

impl From<Cpu> for CpuTemplate {
    fn from(cpu: Cpu) -> Self {
        let capabilities = |waived| {
            cpu.kvm_capabilities
                .iter()
                .filter(|it| it.1 == waived)
                .map(|it| it.0)
                .collect()
        };
        let leaf = |it: &Leaf| LeafChange {
            leaf: it.leaf.0,
            subleaf: it.subleaf.0,
            flags: it.flags,
            registers: it
                .modifiers
                .iter()
                .map(|it| (it.register, it.bitmap.0))
                .collect(),
        };
        Self {
            required_capabilities: capabilities(false),
            waived_capabilities: capabilities(true),
            leaves: cpu.cpuid_modifiers.iter().map(leaf).collect(),
            msrs: cpu
                .msr_modifiers
                .iter()
                .map(|it| (it.addr.0, it.bitmap.0))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bitmap_forces_only_its_digits_and_fits_its_register() {
        let bits = |text: &str| Bitmap::<32>::try_from(text.to_owned()).map(|it| it.0);
        assert_eq!(
            bits("0b1x_0x"),
            Ok(Bits {
                mask: 0b1010,
                value: 0b1000
            })
        );
        assert!(bits(&"x".repeat(33)).is_err() && bits("0b12").is_err());
    }
}
