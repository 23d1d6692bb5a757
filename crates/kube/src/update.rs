//! What the watches and the executor tell the controller.

use weir_manager::pods::{Change, Gang, Uid};

use crate::devices::GpuSlice;
use crate::pods::PodInfo;
use crate::sites::{Constraints, NodeInfo};

/// In an update of an object, `None` means that the object has been deleted.
pub enum Update {
    /// With whether the namespace has opted in.
    Namespace(Uid, Option<bool>),
    Node(Uid, Option<NodeInfo>),
    /// With the Job's gang, if it is one.
    Job(Uid, Option<Option<Gang>>),
    Slice(Uid, Option<GpuSlice>),
    /// With how many GPUs the template asks for.
    ClaimTemplate(Uid, u64),
    /// The end of a look-up, with the PodGroup's size if that could be read.
    PodGroup(Uid, Option<u32>),
    Pod(Uid, Option<Box<(PodInfo, Constraints)>>),
    /// One kind has been listed for the first time.
    Synced,
    /// The executor could not carry out an order.
    Outcome(Change),
}
