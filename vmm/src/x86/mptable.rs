//! The table that tells the guest of its CPUs and IO-APIC, by Intel's MultiProcessor
//! Specification 1.4, chapter 4. Parsing it costs the guest far less than ACPI would.

use kvm_bindings::KVM_IOAPIC_NUM_PINS;

use super::layout::{IO_APIC, LOCAL_APIC, MP_TABLE};

const REVISION: u8 = 4;
const POINTER_BYTES: usize = 16;
const HEADER_BYTES: usize = 44;

const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOT_PROCESSOR: u8 = 2;
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const EXTERNAL: u8 = 3;
const ALL_PROCESSORS: u8 = 0xff;
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;
/// What KVM's IO-APIC reports after reset.
const IO_APIC_ID: u8 = 0;

/// The floating pointer and the table after it, to be placed at [`MP_TABLE`].
pub(super) fn build(cpus: u8) -> Vec<u8> {
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..cpus {
        let flags = ENABLED | if id == 0 { BOOT_PROCESSOR } else { 0 };
        let mut entry = vec![PROCESSOR, id, LOCAL_APIC_VERSION, flags];
        entry.resize(20, 0);
        entries.push(entry);
    }
    entries.push([&[BUS, 0][..], b"ISA   "].concat());
    let io_apic = [IO_APIC_ENTRY, IO_APIC_ID, IO_APIC_VERSION, ENABLED];
    entries.push([io_apic, IO_APIC.to_le_bytes()].concat());
    for pin in 0..KVM_IOAPIC_NUM_PINS as u8 {
        entries.push(vec![IO_INTERRUPT, VECTORED, 0, 0, 0, pin, IO_APIC_ID, pin]);
    }
    entries.push(vec![LOCAL_INTERRUPT, EXTERNAL, 0, 0, 0, 0, 0, 0]);
    entries.push(vec![LOCAL_INTERRUPT, NMI, 0, 0, 0, 0, ALL_PROCESSORS, 1]);

    let body = entries.concat();
    let length = (HEADER_BYTES + body.len()) as u16;
    let table = summed(
        &[b"PCMP", &length.to_le_bytes(), &[REVISION]],
        &[
            b"KEIKI   microVM     ",
            &[0; 6],
            &(entries.len() as u16).to_le_bytes(),
            &LOCAL_APIC.to_le_bytes(),
            &[0; 4],
            &body,
        ],
    );
    let address = MP_TABLE.0 as u32 + POINTER_BYTES as u32;
    let pointer = summed(
        &[b"_MP_", &address.to_le_bytes(), &[1, REVISION]],
        &[&[0; 5]],
    );
    [pointer, table].concat()
}

/// Joins the fields, with the byte between them that makes the whole sum to zero.
fn summed(before: &[&[u8]], after: &[&[u8]]) -> Vec<u8> {
    let (before, after) = (before.concat(), after.concat());
    let checksum = (before.iter().chain(&after)).fold(0u8, |sum, byte| sum.wrapping_sub(*byte));
    [before, vec![checksum], after].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_table_fits_its_kibibyte_and_sums_to_zero() {
        let bytes = build(crate::MAX_VCPUS);
        assert!(bytes.len() <= 1024);
        let (pointer, table) = bytes.split_at(POINTER_BYTES);
        for part in [pointer, table] {
            assert_eq!(part.iter().fold(0u8, |a, b| a.wrapping_add(*b)), 0);
        }
        assert_eq!(u16::from_le_bytes([table[4], table[5]]), table.len() as u16);
        assert_eq!(table[HEADER_BYTES..][..2], [PROCESSOR, 0]);
    }
}
