//! The names that Weir gives things in Kubernetes.

/// The scheduling gate that keeps a pod waiting until the manager grants it room.
pub const GATE: &str = "weir/quota";
/// The label by which a namespace opts in.
pub const ENABLED: &str = "weir/enabled";
/// This and the next two are labels or annotations, of pods and of Jobs.
pub const PREEMPTIBLE: &str = "weir/preemptible";
pub const GANG: &str = "weir/gang";
pub const GANG_SIZE: &str = "weir/gang-size";
/// The name of the webhook's configuration, of its Secret and of the Lease, as in the manifests.
pub const NAME: &str = "weir";
