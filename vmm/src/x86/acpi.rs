//! The ACPI tables through which a distribution's kernel finds its CPUs and devices.
//!
//! The machine is "hardware-reduced" (ACPI 6.5, section 4.1), so there are no registers to emulate.

use acpi_tables::Aml;
use acpi_tables::aml::{self, EISAName, IO, Interrupt, Name, Path, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::layout::{
    self, ACPI_TABLES, EVENT_IRQ, GENERATION_ID, IO_APIC, KEYBOARD_IRQ, LOCAL_APIC, SERIAL_IRQ,
    SERIAL_PORTS, VIRTIO_STRIDE,
};
use crate::devices::keyboard::{COMMAND_PORT, DATA_PORT};

const OEM: [u8; 6] = *b"KEIKI ";
const TABLE: [u8; 8] = *b"MICROVM ";
const HEADER_BYTES: u32 = 36;
/// The first with 64-bit integers.
const DSDT_REVISION: u8 = 2;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;
const GENERATION_DEVICE: &str = "\\_SB_.VGEN";
const STATUS_CHANGED: u8 = 0x80;

/// The root pointer and the tables after it, to be placed at [`ACPI_TABLES`].
pub(crate) fn build(cpus: u8, virtio_devices: usize) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(size_of::<u64>()), 0);
        let address = ACPI_TABLES.0 + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(place(&devices(virtio_devices)))
        .flag(Flags::HwReducedAcpi)
        // These say that the buttons are not fixed hardware.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();

    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(LOCAL_APIC));
    (0..cpus)
        .for_each(|id| madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled)));
    madt.add_structure(IoApic::new(0, IO_APIC, 0));

    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt.finalize()));
    xsdt.add_entry(place(&madt));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    bytes.splice(..root.len(), root);
    bytes
}

fn devices(virtio_devices: usize) -> Sdt {
    let name = |name: &str, value: &dyn Aml| Name::new(name.into(), value);
    let resources = |list: &[&dyn Aml]| name("_CRS", &ResourceTemplate::new(list.to_vec()));
    // Consumed, edge-triggered, active high and not shared.
    let irq = |line| Interrupt::new(true, true, false, false, line);
    let ports = |first, count| IO::new(first, first, 1, count);
    let mut body = Vec::new();
    let mut add = |path: &str, parts: &[&dyn Aml]| {
        aml::Device::new(path.into(), parts.to_vec()).to_aml_bytes(&mut body)
    };

    for index in 0..virtio_devices {
        let (address, line) = layout::virtio_slot(index);
        let registers = aml::Memory32Fixed::new(true, address as u32, VIRTIO_STRIDE as u32);
        add(
            &format!("\\_SB_.V{index:03}"),
            &[
                &name("_HID", &"LNRO0005"),
                &name("_UID", &index),
                &name("_CCA", &aml::ONE),
                &resources(&[&registers, &irq(line)]),
            ],
        );
    }
    let serial = resources(&[
        &ports(SERIAL_PORTS.start, SERIAL_PORTS.len() as u8),
        &irq(SERIAL_IRQ),
    ]);
    add(
        "\\_SB_.COM1",
        &[&name("_HID", &EISAName::new("PNP0501")), &serial],
    );
    let keyboard = resources(&[
        &ports(DATA_PORT, 1),
        &ports(COMMAND_PORT, 1),
        &irq(KEYBOARD_IRQ),
    ]);
    add(
        "\\_SB_.KBD_",
        &[&name("_HID", &EISAName::new("PNP0303")), &keyboard],
    );

    // Microsoft's "Virtual Machine Generation ID", and the event device that announces a new one.
    let address = name(
        "ADDR",
        &aml::Package::new(vec![&(GENERATION_ID.0 as u32), &0u32]),
    );
    add(
        GENERATION_DEVICE,
        &[
            &name("_HID", &"VMGENCTR"),
            &name("_CID", &"VM_Gen_Counter"),
            &name("_DDN", &"VM_Gen_Counter"),
            &address,
        ],
    );
    let target = Path::new(GENERATION_DEVICE);
    let notify = aml::Notify::new(&target, &STATUS_CHANGED);
    let handler = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    add(
        "\\_SB_.GED_",
        &[
            &name("_HID", &"ACPI0013"),
            &resources(&[&irq(EVENT_IRQ)]),
            &handler,
        ],
    );

    let mut table = Sdt::new(*b"DSDT", HEADER_BYTES, DSDT_REVISION, OEM, TABLE, 1);
    table.append_slice(&body);
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_tables_fit_beneath_the_kernel() {
        let bytes = build(crate::MAX_VCPUS, crate::devices::MAX_DEVICES);
        assert!(bytes.starts_with(b"RSD PTR "));
        assert!(ACPI_TABLES.0 + (bytes.len() as u64) < layout::HIGH_MEMORY.0);
    }
}
