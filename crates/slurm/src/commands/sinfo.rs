use std::collections::HashMap;
use std::ffi::OsString;
use std::rc::Rc;

use weir_client::Client;
use weir_protocol::{Error, Node, NodeState};

use crate::fault::Fault;
use crate::getopt::Syntax;
use crate::job::sites;
use crate::report::layout::{self, Layout};
use crate::report::node_fields::{FIELDS, Nodes, SUMS, state};
use crate::report::say;
use crate::values::{hosts, time};

const SYNTAX: Syntax = Syntax {
    command: "sinfo",
    used: &[
        "d/dead o/format= O/Format= R/list-reasons l/long N/Node n/nodes= h/noheader p/partition= r/responding S/sort= t/states= s/summarize",
    ],
    ignored: &["a/all M/clusters= cluster= e/exact federation hide local noconvert v/verbose"],
    refused: &["i/iterate= json T/reservation yaml"],
    stops_at_operand: false,
};

/// In the order of their names, with numbers as numbers.
pub async fn nodes(client: &mut Client) -> Result<Vec<Node>, Error> {
    let mut nodes = client.nodes().await?;
    nodes.sort_by(|a, b| hosts::split(&a.name).cmp(&hosts::split(&b.name)));
    Ok(nodes)
}

pub async fn run(mut client: Client, arguments: Vec<OsString>) -> Result<u8, Fault> {
    let given = SYNTAX
        .environment("SINFO_", "FORMAT:format PARTITION:partition SORT:sort")?
        .then(SYNTAX.parse(arguments)?);
    let (by_node, is_long, own_format) = (
        given.has("Node"),
        given.has("long"),
        given.last_of(&["format", "Format"]),
    );
    let mut layout = match own_format {
        Some(("format", format)) => Layout::short(format, FIELDS),
        Some((_, format)) => Layout::long(format, FIELDS),
        None if given.has("summarize") => Layout::short("%9P %.5a %.10l %.16F %N", FIELDS),
        None if by_node && is_long => Layout::short(
            "%9N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
            FIELDS,
        ),
        None if by_node => Layout::short("%9N %.6D %.9P %6t", FIELDS),
        None if given.has("list-reasons") => Layout::short("%20E %9u %19H %N", FIELDS),
        None if is_long => {
            Layout::short("%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N", FIELDS)
        }
        None => Layout::short("%9P %.5a %.10l %.6D %.6t %N", FIELDS),
    }?;
    let named = hosts::expand(given.get("nodes").unwrap_or_default())
        .ok_or_else(|| Fault::invalid("nodes"))?;
    let (partitions, states) = (given.list("partition"), given.list("states"));
    let is_in_state = |node: &Node, word: &str| {
        let ([short, long, _], word) = (state(node), word.to_lowercase());
        word == "all"
            || word == short
            || long.starts_with(&word)
            || (word.starts_with("alloc") && node.grants > 0)
    };
    let is_shown = |node: &&Node| {
        (named.is_empty() || named.contains(&node.name))
            && (states.is_empty() || states.iter().any(|word| is_in_state(node, word)))
            && (!given.has("list-reasons") || node.state != NodeState::Up)
            && !given.has(if node.state == NodeState::Down {
                "responding"
            } else {
                "dead"
            })
    };

    let (nodes, mut rows, mut places) = (
        nodes(&mut client).await?,
        Vec::<Nodes>::new(),
        HashMap::new(),
    );
    for (partition, members) in sites::partitions(&nodes)
        .into_iter()
        .filter(|(name, _)| partitions.is_empty() || partitions.contains(name))
    {
        for node in members.into_iter().filter(is_shown) {
            let row = Nodes {
                partition: partition.into(),
                nodes: vec![Rc::new(node.clone())],
            };
            let telling = layout
                .cells
                .iter()
                .filter(|cell| !SUMS.contains(cell.field.letter));
            let key: Vec<_> = telling
                .map(|cell| (cell.field.value)(&row).into_owned())
                .chain(by_node.then(|| format!("{partition} {}", node.name)))
                .collect();
            match *places.entry(key).or_insert(rows.len()) {
                place if place == rows.len() => rows.push(row),
                place => rows[place].nodes.extend(row.nodes),
            }
        }
    }
    for row in &mut rows {
        row.nodes
            .sort_by(|a, b| hosts::split(&a.name).cmp(&hosts::split(&b.name)));
        row.nodes.dedup_by(|a, b| a.name == b.name);
    }
    if by_node {
        rows.sort_by(|a, b| hosts::split(&a.nodes[0].name).cmp(&hosts::split(&b.nodes[0].name)));
    }
    layout::sort(&mut rows, given.get("sort").unwrap_or_default(), FIELDS)?;
    if own_format.is_none() {
        ['P', 'N']
            .into_iter()
            .for_each(|letter| layout.widen(letter, &rows));
    }
    if is_long && !given.has("noheader") {
        say(&time::formatted(time::now(), "%a %b %d %H:%M:%S %Y"))?;
    }
    Ok(layout.print(&rows, !given.has("noheader")).map(|()| 0)?)
}
