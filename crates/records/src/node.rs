//! What is known of a node, whether or not it is connected.

use weir_protocol::Labels;
use weir_protocol::agent::Condition;
use weir_protocol::units::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeRecord {
    pub name: String,
    /// Changes whenever the node may have forgotten what it started.
    pub incarnation: String,
    pub condition: Condition,
    pub labels: Labels,
    pub only_user: Option<String>,
    pub enforced: Vec<String>,
    pub version: String,
    /// Where other nodes reach it.
    pub host: String,
    /// How long after it was last heard from its tasks that may run again are sure to be dead.
    pub fence: Micros,
    /// Why an administrator drained it.
    pub drained: Option<String>,
    /// A node that was removed keeps its record, because the history names it.
    pub removed: bool,
    /// Its token was revoked, and it may join again under the same name.
    pub revoked: bool,
}
