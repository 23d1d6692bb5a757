use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::admin::{NodeAction, NodeChange};
use weir_protocol::text::count;

use crate::show;

/// Drain, resume or remove nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir node drain gpu3 --reason 'new fan'     its tasks finish, and it gets no more
  weir node resume gpu3
  weir node remove gpu3                       it is gone for good: its tasks are lost, its \
      credentials void")]
pub struct Node {
    #[arg(value_name = "drain|resume|remove", value_parser = parse_action)]
    action: NodeAction,
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    /// Shown by `weir nodes`, and recorded
    #[arg(long)]
    reason: Option<String>,
}

fn parse_action(text: &str) -> serde_json::Result<NodeAction> {
    serde_json::from_value(text.into())
}

impl Node {
    pub async fn run(self, mut client: Client) -> Outcome {
        let consequence = if self.action == NodeAction::Drain {
            "; it gets no new tasks"
        } else {
            ""
        };
        let change = NodeChange {
            nodes: self.nodes,
            action: self.action,
            reason: self.reason,
        };
        for node in client.change_nodes(&change).await? {
            show::note(&format!(
                "node {} is {}, with {}{consequence}",
                node.name,
                node.state.name(),
                count(node.grants, "grant")
            ));
        }
        Ok(0)
    }
}
