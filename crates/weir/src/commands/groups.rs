use std::io;

use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::units::{CPU, show_amount};
use weir_protocol::{Group, Resources};

use crate::show::{self, Format};

const BAR_CELLS: u64 = 24;
pub const LEGEND: &str = "█ held   ▓ held above quota   ▒ quota not held   ░ demand above quota";

/// Show each group's demand, quota and held resources
#[derive(clap::Args)]
#[command(after_help = "Examples:
  watch weir groups
  weir groups --json | jq '.[] | {name, quota}'")]
pub struct Groups {
    #[command(flatten)]
    format: Format,
}

impl Groups {
    pub async fn run(self, mut client: Client) -> Outcome {
        let groups = client.groups().await?;
        print(&groups, &client.cluster().await?.capacity, &self.format)?;
        Ok(0)
    }
}

pub fn print(groups: &[Group], capacity: &Resources, format: &Format) -> io::Result<()> {
    if format.json {
        return show::json(&groups);
    } else if groups.is_empty() {
        show::note("there are no groups yet");
        return Ok(());
    }
    let header = [
        "GROUP",
        "WEIGHT",
        "RESOURCE",
        "DEMAND",
        "QUOTA",
        "HELD",
        "OF THE CLUSTER",
        "BOUNDS",
    ];
    show::table(
        Some(header),
        groups.iter().flat_map(|group| rows(group, capacity)),
    )?;
    show::line("")?;
    show::line(LEGEND)
}

fn rows(group: &Group, capacity: &Resources) -> Vec<[String; 8]> {
    let mut resources = group.demand.clone();
    resources.0.retain(|_, demand| *demand > 0);
    resources.0.extend(
        group
            .min
            .0
            .keys()
            .chain(group.max.0.keys())
            .map(|name| (name.clone(), 0)),
    );
    if resources.0.is_empty() {
        resources.0.insert(
            capacity
                .in_order()
                .first()
                .map_or(CPU, |(name, _)| name)
                .into(),
            0,
        );
    }
    let row = |(line, (resource, _)): (usize, (&str, u64))| {
        let [demand, quota, held] =
            [&group.demand, &group.quota, &group.held].map(|amounts| amounts.get(resource));
        let bound = |name, amounts: &Resources| {
            Some(format!(
                "{name} {}",
                show_amount(resource, *amounts.0.get(resource)?)
            ))
        };
        let unmet = group
            .unmet_min
            .iter()
            .any(|name| name == resource)
            .then(|| "guarantees exceed capacity".into());
        let bounds: Vec<_> = [bound("min", &group.min), bound("max", &group.max), unmet]
            .into_iter()
            .flatten()
            .collect();
        let once = |text: String| if line == 0 { text } else { String::new() };
        let [shown_demand, shown_quota, shown_held] =
            [demand, quota, held].map(|amount| show_amount(resource, amount));
        let bar = bar(demand, quota, held, capacity.get(resource));
        let (name, weight) = (once(group.name.clone()), once(group.weight.to_string()));
        [
            name,
            weight,
            resource.into(),
            shown_demand,
            shown_quota,
            shown_held,
            bar,
            bounds.join(", "),
        ]
    };
    resources
        .in_order()
        .into_iter()
        .enumerate()
        .map(row)
        .collect()
}

pub fn bar(demand: u64, quota: u64, held: u64, capacity: u64) -> String {
    let cells = |amount: u64| {
        ((amount as f64 / capacity.max(1) as f64 * BAR_CELLS as f64).round() as u64)
            .max(amount.min(1))
    };
    let cell = |at| match (at < cells(held), at < cells(quota)) {
        (true, true) => '█',
        (true, false) => '▓',
        (false, true) => '▒',
        (false, false) if at < cells(demand) => '░',
        (false, false) => '·',
    };
    (0..BAR_CELLS).map(cell).collect()
}
