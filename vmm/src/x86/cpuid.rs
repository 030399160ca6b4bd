//! The CPU that a guest sees.
//!
//! It is what KVM_GET_SUPPORTED_CPUID reports, with the topology filled in (one socket)
//! and less the features whose state a snapshot would not carry.

use std::arch::x86_64::__cpuid;

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Entry};

use serde::{Deserialize, Serialize};

use self::Register::{Eax, Ebx, Ecx, Edx};
use crate::error::{Error, Result};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const EXTENDED_FEATURES: u32 = 7;
const INTEL_COUNTERS: u32 = 0xa;
const TOPOLOGY: u32 = 0xb;
const XSAVE: u32 = 0xd;
const AMX_TILES: u32 = 0x1d;
const AMX_ARITHMETIC: u32 = 0x1e;
const TOPOLOGY_V2: u32 = 0x1f;
const KVM_FEATURES: u32 = 0x4000_0001;
const AMD_FEATURES: u32 = 0x8000_0001;
const BRAND: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
const POWER: u32 = 0x8000_0007;
const ADDRESS_SIZES: u32 = 0x8000_0008;
const AMD_SVM: u32 = 0x8000_000a;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_ENCRYPTION: u32 = 0x8000_001f;
const AMD_MORE_FEATURES: u32 = 0x8000_0021;
const AMD_COUNTERS: u32 = 0x8000_0022;

const TSC_DEADLINE: u32 = 1 << 24;
const HYPERVISOR: u32 = 1 << 31;
const MULTIPLE_CPUS: u32 = 1 << 28;

/// One of CPUID's results.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "their names say it all")]
pub enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// Leaf, subleaf, register and the bits that no guest gets.
const HIDDEN: &[(u32, u32, Register, u32)] = &[
    // Debug store, VMX, performance capabilities.
    (FEATURES, 0, Ecx, 1 << 2 | 1 << 5 | 1 << 15),
    (FEATURES, 0, Edx, 1 << 21),
    // SGX, processor trace.
    (EXTENDED_FEATURES, 0, Ebx, 1 << 2 | 1 << 25),
    // Shadow stacks, SGX launch control.
    (EXTENDED_FEATURES, 0, Ecx, 1 << 7 | 1 << 30),
    // Last-branch records, indirect branch tracking, and AMX, whose tiles KVM gives only to a
    // process that has asked for them.
    (EXTENDED_FEATURES, 0, Edx, 0b11 << 19 | 0b1101 << 22),
    // FRED, AMX-FP16.
    (EXTENDED_FEATURES, 1, Eax, 1 << 17 | 1 << 21),
    // AMX-COMPLEX.
    (EXTENDED_FEATURES, 1, Edx, 1 << 8),
    // AMX's two parts of the XSAVE area, of which Linux 6.1 reports one although XSETBV takes both
    // or neither; and XFD, which guards only them.
    (XSAVE, 0, Eax, 0b11 << 17),
    (XSAVE, 1, Eax, 1 << 4),
    // The supervisor state of shadow stacks.
    (XSAVE, 1, Ecx, 0b11 << 11),
    // SVM, core performance counters.
    (AMD_FEATURES, 0, Ecx, 1 << 2 | 1 << 23),
    // Asynchronous page faults, which a copy would wait for in vain; and steal time, with the TLB
    // flush that rests on it, which makes the host write to a guest page at every entry.
    (KVM_FEATURES, 0, Eax, 0b11 << 4 | 0b11 << 9 | 1 << 14),
];

/// The registers that list features. A restored guest relies on every bit that it has seen.
const FEATURE_REGISTERS: &[(u32, u32, Register)] = &[
    (FEATURES, 0, Ecx),
    (FEATURES, 0, Edx),
    (EXTENDED_FEATURES, 0, Ebx),
    (EXTENDED_FEATURES, 0, Ecx),
    (EXTENDED_FEATURES, 0, Edx),
    (EXTENDED_FEATURES, 1, Eax),
    (EXTENDED_FEATURES, 1, Edx),
    (EXTENDED_FEATURES, 2, Edx),
    (XSAVE, 0, Eax),
    (XSAVE, 1, Eax),
    (XSAVE, 1, Ecx),
    (KVM_FEATURES, 0, Eax),
    (AMD_FEATURES, 0, Ecx),
    (AMD_FEATURES, 0, Edx),
    // The invariant TSC, which a guest that has it keeps time by.
    (POWER, 0, Edx),
    (ADDRESS_SIZES, 0, Ebx),
    // AMD's defences against speculation, and the flaws that a guest need not defend against.
    (AMD_MORE_FEATURES, 0, Eax),
    (AMD_MORE_FEATURES, 0, Ecx),
];

impl Register {
    pub(super) fn of(self, entry: &mut Entry) -> &mut u32 {
        match self {
            Eax => &mut entry.eax,
            Ebx => &mut entry.ebx,
            Ecx => &mut entry.ecx,
            Edx => &mut entry.edx,
        }
    }
}

fn read(entries: &[Entry], leaf: u32, subleaf: u32, register: Register) -> u32 {
    let mut matching =
        (entries.iter().copied()).filter(|e| (e.function, e.index) == (leaf, subleaf));
    matching.next().map_or(0, |mut e| *register.of(&mut e))
}

/// The model that this host offers, from what KVM supports.
pub(crate) fn model(supported: &[Entry]) -> Vec<Entry> {
    let mut entries = supported.to_vec();
    for entry in &mut entries {
        for &(leaf, subleaf, register, bits) in HIDDEN {
            if (entry.function, entry.index) == (leaf, subleaf) {
                *register.of(entry) &= !bits;
            }
        }
        match entry.function {
            // The API document has the deadline timer reported as a capability instead.
            FEATURES => entry.ecx |= HYPERVISOR | TSC_DEADLINE,
            INTEL_COUNTERS | AMX_TILES | AMX_ARITHMETIC | AMD_SVM | AMD_ENCRYPTION
            | AMD_COUNTERS => {
                (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0);
            }
            // Older kernels leave the brand string to the monitor.
            leaf if BRAND.contains(&leaf) && entry.eax == 0 => {
                let host = __cpuid(leaf);
                (entry.eax, entry.ebx) = (host.eax, host.ebx);
                (entry.ecx, entry.edx) = (host.ecx, host.edx);
            }
            _ => {}
        }
    }
    entries
}

/// The `model` as seen by vCPU `id` of `count`, which with `smt` are two to a core.
pub(crate) fn for_vcpu(model: &[Entry], id: u8, count: u8, smt: bool) -> Vec<Entry> {
    let (id, count) = (u32::from(id), u32::from(count));
    let id_space = count.next_power_of_two();
    let id_bits = id_space.trailing_zeros();
    let thread_bits = u32::from(smt && count > 1);
    let threads = 1 << thread_bits;
    let mut entries = Vec::with_capacity(model.len() + 4);
    for mut entry in model.iter().copied() {
        match entry.function {
            FEATURES => {
                entry.ebx = entry.ebx & 0xffff | id_space << 16 | id << 24;
                entry.edx = entry.edx & !MULTIPLE_CPUS | if count > 1 { MULTIPLE_CPUS } else { 0 };
            }
            INTEL_CACHES | AMD_CACHES if entry.eax & 0x1f != 0 => {
                let level = entry.eax >> 5 & 0b111;
                let sharers = if level < 3 { threads } else { id_space };
                entry.eax = entry.eax & 0x3fff | (sharers - 1) << 14;
                if entry.function == INTEL_CACHES {
                    entry.eax |= (id_space / threads - 1) << 26;
                }
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                if entry.index == 0 {
                    // Each level's shift, CPU count and type: threads, cores, then the end.
                    let levels = [(thread_bits, threads, 1), (id_bits, count, 2), (0, 0, 0)];
                    entries.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| Entry {
                        index,
                        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                        eax,
                        ebx,
                        ecx: kind << 8 | index,
                        edx: id,
                        ..entry
                    }));
                }
                continue;
            }
            ADDRESS_SIZES if is_amd(model) => entry.ecx = id_bits << 12 | (count - 1),
            AMD_TOPOLOGY => {
                (entry.eax, entry.ebx, entry.ecx) = (id, (threads - 1) << 8 | (id / threads), 0)
            }
            _ => {}
        }
        entries.push(entry);
    }
    entries
}

/// Refuses a guest that was saved on a CPU `saved` for which this host's `model` cannot stand in.
pub(crate) fn check_compatible(saved: &[Entry], model: &[Entry]) -> Result<()> {
    let refuse = |difference| Err(Error::Incompatible(difference));
    let (then, now) = (describe(saved), describe(model));
    if then != now {
        return refuse(format!("it was saved on {then}, and this CPU is {now}"));
    }
    if address_bits(saved) > address_bits(model) {
        return refuse(format!(
            "it was saved with {}-bit physical addresses, and this CPU has {}",
            address_bits(saved),
            address_bits(model)
        ));
    }
    for &(leaf, subleaf, register) in FEATURE_REGISTERS {
        let missing = read(saved, leaf, subleaf, register) & !read(model, leaf, subleaf, register);
        if missing != 0 {
            return refuse(format!(
                "it uses CPU features that this host lacks \
                 (CPUID {leaf:#x}.{subleaf}, {register:?} bits {missing:#x})"
            ));
        }
    }
    Ok(())
}

/// The width of a guest's physical address.
pub(crate) fn address_bits(entries: &[Entry]) -> u32 {
    /// What the architecture guarantees when the leaf is absent.
    const LEAST: u32 = 36;
    (read(entries, ADDRESS_SIZES, 0, Eax) & 0xff).clamp(LEAST, 52)
}

fn vendor(entries: &[Entry]) -> String {
    let bytes = [Ebx, Edx, Ecx].map(|register| read(entries, 0, 0, register).to_le_bytes());
    bytes.as_flattened().escape_ascii().to_string()
}

fn is_amd(entries: &[Entry]) -> bool {
    matches!(&*vendor(entries), "AuthenticAMD" | "HygonGenuine")
}

fn describe(entries: &[Entry]) -> String {
    let signature = read(entries, FEATURES, 0, Eax);
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let model = signature >> 4 & 0xf | signature >> 12 & 0xf0;
    format!("{} family {family} model {model}", vendor(entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(function: u32, index: u32, [eax, ebx, ecx, edx]: [u32; 4]) -> Entry {
        Entry {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Entry::default()
        }
    }

    fn intel(signature: u32, leaf_7_ebx: u32) -> Vec<Entry> {
        let name = [b"Genu", b"ntel", b"ineI"].map(|part| u32::from_le_bytes(*part));
        let supported = [
            entry(0, 0, [0x1f, name[0], name[1], name[2]]),
            entry(FEATURES, 0, [signature, 0x4f80_0800, 1 << 5, 0]),
            entry(INTEL_CACHES, 0, [0xfc00_4121, 0, 0, 0]),
            entry(INTEL_CACHES, 3, [0xfc1f_c163, 0, 0, 0]),
            entry(EXTENDED_FEATURES, 0, [0, leaf_7_ebx, 0, 0]),
            entry(TOPOLOGY, 0, [1, 2, 0x100, 79]),
            entry(TOPOLOGY, 1, [7, 112, 0x201, 79]),
        ];
        model(&supported)
    }

    #[test]
    fn each_vcpu_gets_the_machines_topology_and_not_the_hosts() {
        let cpu = for_vcpu(&intel(0x806f8, 0), 5, 6, false);
        assert_eq!(read(&cpu, FEATURES, 0, Ebx), 0x0508_0800);
        assert_eq!(read(&cpu, FEATURES, 0, Ecx), HYPERVISOR | TSC_DEADLINE);
        assert_eq!(read(&cpu, INTEL_CACHES, 0, Eax), 0x1c00_0121);
        assert_eq!(read(&cpu, INTEL_CACHES, 3, Eax), 0x1c01_c163);
        let level = |n| [Eax, Ebx, Ecx, Edx].map(|register| read(&cpu, TOPOLOGY, n, register));
        assert_eq!(level(0), [0, 1, 0x100, 5]);
        assert_eq!(level(1), [3, 6, 0x201, 5]);
        assert_eq!(level(2), [0, 0, 2, 5]);

        let paired = for_vcpu(&intel(0x806f8, 0), 5, 6, true);
        assert_eq!(read(&paired, INTEL_CACHES, 0, Eax), 0x0c00_4121);
        assert_eq!(
            [Eax, Ebx].map(|register| read(&paired, TOPOLOGY, 0, register)),
            [1, 2]
        );
    }

    #[test]
    fn no_trace_of_amx_is_left() {
        let cpu = model(&[
            entry(EXTENDED_FEATURES, 0, [1, 0, 0, 0x03c0_0000]),
            entry(EXTENDED_FEATURES, 1, [0x0020_0030, 0, 0, 0x4100]),
            entry(XSAVE, 0, [0x0002_02e7, 0, 0, 0]),
            entry(XSAVE, 1, [0x1f, 0, 0, 0]),
            entry(AMX_TILES, 0, [1, 0, 0, 0]),
            entry(AMX_ARITHMETIC, 1, [0xf, 0, 0, 0]),
        ]);
        let left = Vec::from_iter(cpu.iter().map(|leaf| (leaf.eax, leaf.edx)));
        let others = [
            (1, 1 << 23),
            (0x30, 0x4000),
            (0x2e7, 0),
            (0xf, 0),
            (0, 0),
            (0, 0),
        ];
        assert_eq!(left, others);
    }

    #[test]
    fn a_guest_keeps_its_steady_tsc_and_its_defences() {
        let automatic_ibrs = entry(AMD_MORE_FEATURES, 0, [1 << 8, 0, 0, 0]);
        for feature in [entry(POWER, 0, [0, 0, 0, 1 << 8]), automatic_ibrs] {
            check_compatible(&[], &[feature]).unwrap();
            check_compatible(&[feature], &[]).unwrap_err();
        }
    }

    #[test]
    fn another_model_or_a_missing_feature_is_named() {
        let saved = intel(0x806f8, 1 << 16);
        check_compatible(&saved, &intel(0x806f7, 1 << 16 | 1)).unwrap();
        let refusal = |host| check_compatible(&saved, host).unwrap_err().to_string();
        let (older, poorer) = (intel(0x50657, 1 << 16), intel(0x806f8, 0));
        assert!(
            refusal(&older).contains("model 143, and this CPU is GenuineIntel family 6 model 85")
        );
        assert!(refusal(&poorer).contains("CPUID 0x7.0, Ebx bits 0x10000"));
    }
}
