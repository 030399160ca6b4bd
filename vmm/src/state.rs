//! Everything of a saved machine but its memory: the `state` file of a snapshot.

use kvm_bindings::kvm_cpuid_entry2;
use serde::{Deserialize, Serialize};

use crate::devices::DevicesState;
use crate::devices::virtio::fs::Fs;
use crate::error::{Context, Error, Result};
use crate::x86::vcpu_state::VcpuState;
use crate::x86::vm_state::VmState;
use crate::{Failure, MAX_VCPUS};

/// The version of the state's encoding, which is its first value.
pub const STATE_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct MachineState {
    pub(crate) shape: Shape,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) vm: VmState,
    pub(crate) devices: DevicesState,
}

/// What is settled when a machine boots, and is the same in all its descendants.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub(crate) vcpus: u8,
    /// Whether each core has two of them.
    pub(crate) smt: bool,
    /// Whether there is an 8254 timer, which only older kernels need.
    pub(crate) has_pit: bool,
    pub(crate) cpu_model: Vec<kvm_cpuid_entry2>,
}

impl MachineState {
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        postcard::to_stdvec(&(STATE_VERSION, self)).context("encode the machine's state")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let invalid = |error: postcard::Error| Error::InvalidState(error.to_string());
        let (version, rest): (u32, _) = postcard::take_from_bytes(bytes).map_err(invalid)?;
        if version != STATE_VERSION {
            return Err(Error::InvalidState(format!(
                "it has version {version}, and this keiki reads {STATE_VERSION}; upgrade keiki"
            )));
        }
        let state: Self = postcard::from_bytes(rest).map_err(invalid)?;
        let count = state.shape.vcpus;
        if !(1..=MAX_VCPUS).contains(&count) || state.vcpus.len() != usize::from(count) {
            return Err(Error::InvalidState("it has a wrong number of vCPUs".into()));
        }
        Ok(state)
    }
}

/// The workspace's part of a sandbox's encoded state.
pub fn workspace_state(state: &[u8]) -> std::result::Result<keiki_workspace::State, Failure> {
    let devices = MachineState::decode(state)?.devices.virtio;
    let found = devices.iter().find_map(|device| device.state::<Fs>());
    Ok(found.ok_or_else(|| Error::InvalidState("its workspace is malformed".into()))?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_newer_state_is_refused_by_version() {
        let refusal = MachineState::decode(&[99, 1, 2, 3]).err().unwrap();
        assert!(refusal.to_string().contains("version 99"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn noise_is_refused(noise in prop::collection::vec(any::<u8>(), 0..2048)) {
            let bytes = [&[STATE_VERSION as u8], &noise[..]].concat();
            prop_assert!(matches!(MachineState::decode(&bytes), Err(Error::InvalidState(_))));
        }
    }
}
