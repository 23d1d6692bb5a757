//! Unix users. Across machines a user is known by name, so ids need not agree.

use std::ffi::CString;

use nix::unistd::{Group, Uid, User, getgrouplist};
use serde::{Deserialize, Serialize};

/// On a request that an agent passes on: its node's secret, and the user that it vouches for.
pub const NODE_HEADER: &str = "weir-node";
pub const USER_HEADER: &str = "weir-user";

/// A user as the machine that they call from knows them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vouched {
    pub name: String,
    pub unix_groups: Vec<String>,
}

impl Vouched {
    pub fn to_header(&self) -> String {
        crate::client::segment(&serde_json::to_string(self).expect("it is plain text"))
    }

    pub fn from_header(header: &[u8]) -> Option<Self> {
        serde_json::from_slice(&percent_encoding::percent_decode(header).collect::<Vec<_>>()).ok()
    }
}

/// The number, for a user who has no name.
pub fn name_of(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

pub fn unix_groups_of(name: &str) -> Vec<String> {
    let ids = || getgrouplist(&CString::new(name).ok()?, User::from_name(name).ok()??.gid).ok();
    ids().into_iter().flatten().filter_map(|id| Some(Group::from_gid(id).ok()??.name)).collect()
}
