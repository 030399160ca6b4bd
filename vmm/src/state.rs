//! Everything of a saved machine but its memory: the `state` file of a snapshot.

use std::fmt;
use std::marker::PhantomData;

use kvm_bindings::kvm_cpuid_entry2;
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::devices::DevicesState;
use crate::devices::virtio::fs::Fs;
use crate::error::{Context, Error, Result};
use crate::x86::vcpu_state::VcpuState;
use crate::x86::vm_state::VmState;
use crate::{Failure, MAX_VCPUS};

/// The version of the state's encoding, which is its first value.
pub const STATE_VERSION: u32 = 1;
/// KVM takes no more.
const MAX_LEAVES: usize = kvm_bindings::KVM_MAX_CPUID_ENTRIES;

#[derive(Serialize, Deserialize)]
pub(crate) struct MachineState {
    pub(crate) shape: Shape,
    #[serde(deserialize_with = "at_most::<_, _, { MAX_VCPUS as usize }>")]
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
    #[serde(deserialize_with = "at_most::<_, _, MAX_LEAVES>")]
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

/// Reads a list of up to `N` items, and gives up on a longer one before it has been read.
///
/// An item can be hundreds of times larger than its encoding, and an owner decodes what a monitor
/// says that it has saved.
pub(crate) fn at_most<'de, D, T, const N: usize>(input: D) -> std::result::Result<Vec<T>, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de>,
{
    struct List<T, const N: usize>(PhantomData<T>);

    impl<'de, T: Deserialize<'de>, const N: usize> Visitor<'de> for List<T, N> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "at most {N} items")
        }

        fn visit_seq<A: SeqAccess<'de>>(
            self,
            mut input: A,
        ) -> std::result::Result<Vec<T>, A::Error> {
            let mut items = Vec::with_capacity(input.size_hint().unwrap_or(0).min(N));
            while let Some(item) = input.next_element()? {
                if items.len() == N {
                    return Err(de::Error::invalid_length(N + 1, &self));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    input.deserialize_seq(List::<T, N>(PhantomData))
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
    use crate::devices::MAX_DEVICES;
    use crate::devices::virtio::Device;
    use crate::devices::virtio::balloon::Balloon;
    use crate::devices::virtio::block::{Block, ScratchDisk};
    use crate::devices::virtio::entropy::Entropy;
    use crate::devices::virtio::net::Net;
    use crate::devices::virtio::pmem::Pmem;
    use crate::devices::virtio::vsock::Vsock;

    #[test]
    fn every_device_in_the_states_of_format_1_is_read() {
        fn has<D: Device>(state: &MachineState) -> bool {
            (state.devices.virtio.iter()).any(|it| it.state::<D>().is_some())
        }

        let sandbox = include_bytes!("../../tests/formats/1/home/snapshots/saved/state");
        let sandbox = MachineState::decode(sandbox).unwrap();
        for has in [
            has::<Pmem>,
            has::<Vsock>,
            has::<Fs>,
            has::<Balloon>,
            has::<ScratchDisk>,
        ] {
            assert!(has(&sandbox));
        }
        let standalone = include_bytes!("../../tests/formats/1/standalone.state");
        let (_saved_at, standalone): (std::time::SystemTime, _) =
            postcard::take_from_bytes(standalone).unwrap();
        let standalone = MachineState::decode(standalone).unwrap();
        for has in [has::<Block>, has::<Net>, has::<Entropy>] {
            assert!(has(&standalone));
        }
    }

    #[test]
    fn a_newer_state_is_refused_by_version() {
        let refusal = MachineState::decode(&[99, 1, 2, 3]).err().unwrap();
        assert!(refusal.to_string().contains("version 99"));
    }

    /// An empty vCPU takes eleven bytes to write, and some 6 KiB once it has been read.
    #[test]
    fn a_list_that_is_too_long_is_refused_before_it_is_read() {
        let shape = |leaves| (1u8, false, false, vec![0u8; leaves]);
        let (vcpu, vm, serial) = ([0u8; 11], [0u8; 5], [0u8; 10]);
        let decode = |leaves, vcpus, devices| {
            let devices = (serial, None::<u8>, vec![[0u8; 12]; devices]);
            let state = (STATE_VERSION, shape(leaves), vec![vcpu; vcpus], vm, devices);
            let bytes = postcard::to_stdvec(&state).unwrap();
            postcard::from_bytes::<(u32, MachineState)>(&bytes).is_ok()
        };
        assert!(decode(MAX_LEAVES, MAX_VCPUS.into(), MAX_DEVICES));
        assert!(!decode(MAX_LEAVES + 1, 1, 1));
        assert!(!decode(1, usize::from(MAX_VCPUS) + 1, 1));
        assert!(!decode(1, 1, MAX_DEVICES + 1));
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
