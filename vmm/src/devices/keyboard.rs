//! An i8042 controller with a keyboard that has only Ctrl-Alt-Del. Guests also reset through it.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::irq::Irq;
use crate::error::{Error, Result};

pub(crate) const DATA_PORT: u16 = 0x60;
pub(crate) const COMMAND_PORT: u16 = 0x64;

const BUFFER_BYTES: usize = 16;
/// Left Ctrl, left Alt and Delete going down, in scan code set 2.
const CTRL_ALT_DEL: [u8; 4] = [0x14, 0x11, 0xe0, 0x71];

const STATUS_OUTPUT_FULL: u8 = 1;
const STATUS_UNLOCKED: u8 = 1 << 4;
const CONTROL_INTERRUPTS: u8 = 1;
const CONTROL_TESTED: u8 = 1 << 2;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xa9;
const TEST_SELF: u8 = 0xaa;
const READ_OUTPUTS: u8 = 0xd0;
const WRITE_OUTPUTS: u8 = 0xd1;
const ECHO_AS_MOUSE: u8 = 0xd3;
const RESET_CPU: u8 = 0xfe;

const KEYBOARD_IDENTIFY: u8 = 0xf2;
const KEYBOARD_RESET: u8 = 0xff;
const ACKNOWLEDGED: u8 = 0xfa;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeyboardState {
    control: u8,
    outputs: u8,
    /// The command that is waiting for its argument.
    command: Option<u8>,
    buffer: VecDeque<u8>,
}

pub(crate) struct Keyboard {
    pub(super) state: KeyboardState,
    irq: Irq,
}

/// The guest has pulled the CPU's reset line.
pub(super) struct Reset;

impl Keyboard {
    pub(super) fn new(irq: Irq) -> Self {
        let state = KeyboardState {
            control: CONTROL_TESTED | CONTROL_INTERRUPTS,
            outputs: 0,
            command: None,
            buffer: VecDeque::new(),
        };
        Self { state, irq }
    }

    pub(crate) fn press_ctrl_alt_del(&mut self) -> Result<()> {
        if self.state.buffer.len() + CTRL_ALT_DEL.len() > BUFFER_BYTES {
            return Err(Error::Config(
                "the guest is not reading its keyboard; its kernel needs CONFIG_SERIO_I8042 and \
                 CONFIG_KEYBOARD_ATKBD"
                    .into(),
            ));
        }
        self.state.buffer.extend(CTRL_ALT_DEL);
        self.interrupt();
        Ok(())
    }

    fn interrupt(&self) {
        if !self.state.buffer.is_empty() && self.state.control & CONTROL_INTERRUPTS != 0 {
            self.irq.pulse();
        }
    }

    pub(super) fn read(&mut self, port: u16) -> u8 {
        if port == COMMAND_PORT {
            return STATUS_UNLOCKED
                | (STATUS_OUTPUT_FULL * u8::from(!self.state.buffer.is_empty()));
        }
        let byte = self.state.buffer.pop_front();
        self.interrupt();
        byte.unwrap_or(0)
    }

    pub(super) fn write(&mut self, port: u16, byte: u8) -> Option<Reset> {
        let state = &mut self.state;
        match (port, state.command.take(), byte) {
            (COMMAND_PORT, _, RESET_CPU) => return Some(Reset),
            (COMMAND_PORT, _, READ_CONTROL) => state.buffer = [state.control].into(),
            (COMMAND_PORT, _, READ_OUTPUTS) => state.buffer = [state.outputs].into(),
            (COMMAND_PORT, _, TEST_SELF) => state.buffer = [0x55].into(),
            (COMMAND_PORT, _, WRITE_CONTROL | WRITE_OUTPUTS | ECHO_AS_MOUSE) => {
                state.command = Some(byte)
            }
            (DATA_PORT, Some(WRITE_CONTROL), _) => state.control = byte,
            (DATA_PORT, Some(WRITE_OUTPUTS), _) => state.outputs = byte,
            // Failing both tests at once spares Linux a wait for a mouse.
            (COMMAND_PORT, _, TEST_MOUSE_PORT) | (DATA_PORT, Some(_), _) => {
                state.buffer = [1].into()
            }
            (DATA_PORT, None, _) => {
                state.buffer = match byte {
                    KEYBOARD_IDENTIFY => [ACKNOWLEDGED, 0xab, 0x83].into(),
                    KEYBOARD_RESET => [ACKNOWLEDGED, 0xaa].into(),
                    _ => [ACKNOWLEDGED].into(),
                };
                self.interrupt();
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering};

    use super::*;

    #[test]
    fn each_byte_of_a_key_has_its_interrupt_and_unread_keys_are_bounded() {
        let edges = Arc::new(AtomicU32::new(0));
        let mut keyboard = Keyboard::new(Irq::new(edges.clone(), 1));
        keyboard.press_ctrl_alt_del().unwrap();
        assert_eq!([DATA_PORT; 4].map(|port| keyboard.read(port)), CTRL_ALT_DEL);
        assert_eq!(edges.load(Ordering::SeqCst), 4);
        assert_eq!(keyboard.read(COMMAND_PORT) & STATUS_OUTPUT_FULL, 0);
        assert_eq!(
            (0..9)
                .filter(|_| keyboard.press_ctrl_alt_del().is_ok())
                .count(),
            4
        );
        assert!(keyboard.write(COMMAND_PORT, RESET_CPU).is_some());
    }
}
