use weir_client::Client;
use weir_config::words::show_labels;
use weir_console::failure::Outcome;
use weir_protocol::Node;
use weir_protocol::units::show_amount;

use crate::show::{self, Format};

/// List the nodes, and what is held on each
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir nodes
  weir nodes --json | jq '.[].resources'")]
pub struct Nodes {
    #[command(flatten)]
    format: Format,
}

impl Nodes {
    pub async fn run(self, mut client: Client) -> Outcome {
        let nodes = client.nodes().await?;
        if self.format.json {
            show::json(&nodes)?;
        } else {
            let header = [
                "NODE",
                "STATE",
                "GRANTS",
                "HELD/OFFERED",
                "ENFORCES",
                "LABELS",
                "NOTE",
            ];
            show::table(Some(header), nodes.into_iter().map(row))?;
        }
        Ok(0)
    }
}

pub fn held_of_offered(node: &Node) -> String {
    let usage = |(name, offered)| {
        format!(
            "{name} {}/{}",
            show_amount(name, node.held.get(name)),
            show_amount(name, offered)
        )
    };
    node.resources
        .in_order()
        .into_iter()
        .map(usage)
        .collect::<Vec<_>>()
        .join("  ")
}

fn row(node: Node) -> [String; 7] {
    let usage = held_of_offered(&node);
    let enforced = if node.enforced.is_empty() {
        "nothing".into()
    } else {
        node.enforced.join(",")
    };
    let other_version = Some(&node.version)
        .filter(|&version| !version.is_empty() && version != env!("CARGO_PKG_VERSION"));
    let notes = [
        node.reason,
        node.only_user.map(|user| format!("only for {user}")),
        other_version.map(|version| format!("weir {version}")),
    ];
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    [
        node.name,
        node.state.name().into(),
        node.grants.to_string(),
        usage,
        enforced,
        show_labels(&node.labels),
        notes.join("; "),
    ]
}
