//! A saved machine, as far as it can be restored without KVM.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::plug;
use crate::devices::DevicesState;
use crate::devices::irq::Irq;
use crate::devices::keyboard::{COMMAND_PORT, DATA_PORT, Keyboard};
use crate::devices::serial::Serial;
use crate::devices::virtio::Device;
use crate::devices::virtio::mmio::{SavedDevice, Transport};
use crate::devices::virtio::specimens::{balloon, entropy, fs, net, pmem, scratch_disk};
use crate::devices::virtio::vsock::Vsock;
use crate::state::{MachineState, STATE_VERSION, Shape, workspace_state};

fn irq() -> Irq {
    Irq::new(Arc::new(AtomicU32::new(0)), 1)
}

/// The encoded state of a machine whose CPU is all zeros.
pub fn sound_machine() -> Vec<u8> {
    fn saved<D: Device>(device: D) -> SavedDevice {
        let mut driver = plug(device);
        driver.start();
        driver.device.save().unwrap()
    }

    let mut vsock = Vsock::new(None).unwrap();
    let (_near, far) = UnixStream::pair().unwrap();
    vsock.connect(1, far.into(), true).unwrap();
    let devices = DevicesState {
        serial: Serial::new(irq(), None).save(),
        keyboard: Some(Keyboard::new(irq()).state),
        virtio: vec![
            saved(vsock),
            saved(fs()),
            saved(pmem()),
            saved(entropy()),
            saved(balloon()),
            saved(net(None).0),
            saved(scratch_disk()),
        ],
    };
    let shape = Shape {
        vcpus: 1,
        smt: false,
        has_pit: false,
        cpu_model: vec![Default::default()],
    };
    // A byte for each field: KVM's structures are strings of bytes, and short ones are padded.
    let (vcpus, vm) = (vec![[0u8; 11]], [0u8; 5]);
    let bytes = postcard::to_stdvec(&(STATE_VERSION, shape, vcpus, vm, devices)).unwrap();
    MachineState::decode(&bytes).unwrap();
    bytes
}

/// Decodes `bytes`, loads each device, and uses it.
pub fn restore_machine(bytes: &[u8]) {
    let _ = workspace_state(bytes);
    let Ok(MachineState { devices, .. }) = MachineState::decode(bytes) else {
        return;
    };
    let serial = Serial::new(irq(), None);
    if serial.restore(&devices.serial).is_ok() {
        serial.feed(|room| room.len());
        (0..8).for_each(|offset| serial.write(offset, serial.read(offset)));
    }
    if let Some(state) = devices.keyboard {
        let mut keyboard = Keyboard::new(irq());
        keyboard.state = state;
        let _ = keyboard.press_ctrl_alt_del();
        for port in [DATA_PORT, COMMAND_PORT] {
            let byte = keyboard.read(port);
            keyboard.write(port, byte);
        }
    }
    let (_near, heir) = UnixStream::pair().unwrap();
    let saved = &devices.virtio;
    restore(saved, || Vsock::new(Some(heir.into())).unwrap());
    restore(saved, fs);
    restore(saved, pmem);
    restore(saved, entropy);
    restore(saved, balloon);
    restore(saved, scratch_disk);
    restore(saved, || net(None).0);
}

fn restore<D: Device>(saved: &[SavedDevice], make: impl FnOnce() -> D) {
    let Some(saved) = saved.iter().find(|it| it.state::<D>().is_some()) else {
        return;
    };
    let mut driver = plug(make());
    if driver.device.restore(saved).is_ok() {
        (0..D::QUEUE_SIZES.len()).for_each(|queue| driver.offer(queue, &[&[0; 64]], &[128]));
        let _ = driver.device.process();
        let _ = driver.device.pause();
        let _ = driver.device.save();
    }
}
