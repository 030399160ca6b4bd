//! The guest's name server. It gives each name that the host admits a stand-in address, by which a
//! connection finds its name again. No real address ever enters the guest.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Mutex;

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use super::{ask, lock};
use crate::network::OWN_ADDRESS;

const FIRST: u32 = OWN_ADDRESS.to_bits() + 1;
/// The rest of the /15, without its last address.
const COUNT: u32 = (1 << 17) - 3;
const PROBES: u64 = 16;
const TTL_SECONDS: u32 = 60;
/// A query is one name, and EDNS's options.
const MAX_QUERY_BYTES: usize = 1500;

#[derive(Default)]
pub(super) struct Names(HashMap<Ipv4Addr, String>);

impl Names {
    /// What to ask the host for. A stand-in that was never given out stands for nothing.
    pub(super) fn behind(&self, address: Ipv4Addr) -> Option<String> {
        match (FIRST..FIRST + COUNT).contains(&address.to_bits()) {
            true => self.0.get(&address).cloned(),
            false => Some(address.to_string()),
        }
    }

    /// It comes from a hash, so that a new carrier gives no other name an address that programs
    /// remember.
    fn stand_in(&mut self, name: String) -> Ipv4Addr {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let nth = |probe: u64| {
            Ipv4Addr::from(FIRST + (hasher.finish().wrapping_add(probe) % u64::from(COUNT)) as u32)
        };
        let free = (0..PROBES)
            .map(nth)
            .find(|it| self.0.get(it).is_none_or(|known| *known == name));
        let address = free.unwrap_or(nth(0));
        self.0.insert(address, name);
        address
    }
}

pub(super) fn serve(socket: &UdpSocket, names: &Mutex<Names>) {
    let mut query = [0; MAX_QUERY_BYTES];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query)
            && let Some(answer) = answer(query.split_at(length).0, names)
        {
            let _ = socket.send_to(&answer, client);
        }
    }
}

/// Only IPv4 addresses are known, so other types have no records.
fn answer(query: &[u8], names: &Mutex<Names>) -> Option<Vec<u8>> {
    let query = Packet::parse(query)
        .ok()
        .filter(|it| !it.has_flags(PacketFlag::RESPONSE))?;
    let (mut reply, question) = (Packet::new_reply(query.id()), query.questions.first()?);
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    if question.qtype == TYPE::A.into() {
        let name = question.qname.to_string().to_ascii_lowercase();
        let found = match name == "keiki" || name.rsplit('.').next() == Some("localhost") {
            true => Ok(Some(Ipv4Addr::LOCALHOST)),
            false => ask(name.clone(), 0).map(|it| it.map(|_| lock(names).stand_in(name))),
        };
        match found {
            Ok(Some(address)) => {
                let data = RData::A(address.into());
                (reply.answers).push(ResourceRecord::new(
                    question.qname.clone(),
                    CLASS::IN,
                    TTL_SECONDS,
                    data,
                ));
            }
            Ok(None) => *reply.rcode_mut() = RCODE::NameError,
            Err(_) => *reply.rcode_mut() = RCODE::ServerFailure,
        }
    }
    // Without compression, a long name's answer would be over the 512 bytes that resolvers take.
    reply.build_bytes_vec_compressed().ok()
}
