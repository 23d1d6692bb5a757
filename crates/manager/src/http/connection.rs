//! Who is at the other end of a connection, and whose limit it counts against (R10).

use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Mutex;

use nix::unistd::Uid;
use weir_client::serving::{Admission, RequestKind, Service, Share};
use weir_protocol::Error;

use crate::groups::Account;

pub struct Connection {
    pub origin: Origin,
    counts_against: Mutex<CountsAgainst>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    /// A user of this machine, as the kernel knows them.
    Machine(Uid),
    Network(IpAddr),
}

pub enum CountsAgainst {
    /// The connection has made no valid request yet.
    Address {
        _share: Share<IpAddr>,
        socket: RawFd,
    },
    User(Admission),
    /// The connection is a node's, and a node must always get in.
    Nothing,
}

impl Connection {
    pub fn new(origin: Origin, counts_against: CountsAgainst) -> Self {
        Self {
            origin,
            counts_against: counts_against.into(),
        }
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.origin {
            Origin::Machine(_) => None,
            Origin::Network(address) => Some(address),
        }
    }

    pub fn admit_node(&self) {
        let mut counts_against = self.counts_against.lock().expect("no holder panics");
        if matches!(*counts_against, CountsAgainst::Address { .. }) {
            *counts_against = CountsAgainst::Nothing;
        }
    }

    /// Counts the connection and its request against a user who has been identified.
    pub fn admit_user(&self, account: &Account, kind: RequestKind) -> Result<(), Error> {
        let mut counts_against = self.counts_against.lock().expect("no holder panics");
        if let CountsAgainst::Address { socket, .. } = *counts_against {
            let user = account.name.clone();
            let admission = Admission::new(user, account.is_admin, socket, Service::Direct)?;
            *counts_against = CountsAgainst::User(admission);
        }
        match &mut *counts_against {
            CountsAgainst::User(admission) => admission.begin_request(kind),
            CountsAgainst::Address { .. } | CountsAgainst::Nothing => Ok(()),
        }
    }
}
