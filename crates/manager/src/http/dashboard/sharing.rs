//! The first page: who is due what, now and over time.

use std::collections::BTreeSet;
use weir_engine::queries::{Census, TakeCensus};

use axum::Extension;
use axum::extract::{Query, State};
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use weir_core::parent_name;
use weir_protocol::units::show_amount;
use weir_protocol::{Group, NodeState};

use super::history;
use super::layout::{self, Frame, Page, empty, given, href};
use super::vessels::{self, MOST_DRAWN, Vessel, group_link};
use crate::http::App;
use crate::http::extract::Checked;

const ROWS_IN_VIEW: usize = 8;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct View {
    /// Whose children are shown.
    pub group: String,
    pub over: String,
    pub resource: String,
}

pub async fn page(
    State(manager): App,
    Extension(frame): Extension<Frame>,
    Checked(Query(view)): Checked<Query<View>>,
) -> Page {
    let (census, parent) = (
        manager.engine.execute(TakeCensus).await?,
        given(&view.group),
    );
    let siblings = census
        .groups
        .iter()
        .filter(|group| parent_name(&group.name) == parent.as_deref());
    let parents: BTreeSet<_> = census
        .groups
        .iter()
        .filter_map(|group| parent_name(&group.name))
        .collect();
    let above = census
        .groups
        .iter()
        .find(|group| Some(&group.name) == parent.as_ref());
    let resources = census.capacity.in_order();
    let basins: Vec<_> = resources
        .iter()
        .map(|&(name, all)| (name, all, Vessel::all(siblings.clone(), name)))
        .filter(|(.., vessels)| !vessels.is_empty())
        .collect();
    let over_time = history::section(&manager, &view, &census.capacity).await?;
    let mut lineage: Vec<_> =
        std::iter::successors(parent.as_deref(), |name| parent_name(name)).collect();
    lineage.reverse();
    frame.page("Sharing", "Sharing", html! {
        #sharing data-live {
            .heading {
                h1 {
                    @if parent.is_some() { a href="." { "Sharing" } } @else { "Sharing" }
                    @for name in lineage { " / " a href=(href(".", [("group", name)])) { (name.rsplit('/').next().unwrap_or_default()) } }
                }
                (at_a_glance(&census))
            }
            @if frame.has_pods && basins.is_empty() {
                (empty("No pod is asking for anything", "opt a namespace in with `kubectl label namespace NAME weir/enabled=true`."))
            } @else if resources.is_empty() {
                (empty("No node is up", "add one with the line that `weir token join` prints."))
            } @else if basins.is_empty() {
                (empty("Nobody is asking for anything", "submit a job, and its group appears here: `weir submit --array 1-100 -- sleep 30`"))
            } @else {
                p.lead { "Each vessel is a group's demand. The cluster is poured in to one level, so what one group does not need goes to those still short." }
                (vessels::legend())
                .cards { @for (name, all, vessels) in &basins { (basin(name, *all, above, vessels, &parents)) } }
            }
            (over_time)
        }
    })
}

fn at_a_glance(census: &Census) -> Markup {
    let up: u64 = census
        .nodes
        .iter()
        .filter(|(state, _)| *state == NodeState::Up)
        .map(|(_, count)| count)
        .sum();
    let all: u64 = census.nodes.iter().map(|(_, count)| count).sum();
    html! {
        p.glance {
            a href="nodes" { b { (up) @if up < all { " of " (all) } } @if all == 1 { " node up" } @else { " nodes up" } }
            a href="jobs?state=running" { b { (census.running_tasks) } " running" }
            a href="jobs?state=unfinished" { b { (census.waiting_tasks) } " waiting" }
        }
    }
}

fn basin(
    resource: &str,
    capacity: u64,
    parent: Option<&Group>,
    vessels: &[Vessel],
    parents: &BTreeSet<&str>,
) -> Markup {
    let show = |amount| show_amount(resource, amount);
    let held = vessels.iter().map(|vessel| vessel.held).sum();
    let mut listed = vessels[vessels.len().saturating_sub(MOST_DRAWN)..].to_vec();
    listed.sort_by_key(|vessel| &vessel.group.name);
    let table = layout::table(
        layout::resource(resource),
        "figures",
        &["Group", "Weight", "Demand", "Quota", "Held"],
        html! {
            @for Vessel { group, demand, quota, held } in listed {
                tr {
                    th scope="row" {
                        (group_link(&group.name, parents.contains(group.name.as_str())))
                        @for (bound, amounts) in [("min", &group.min), ("max", &group.max)] {
                            @if let Some(&amount) = amounts.0.get(resource) { " " small { (bound) " " (show(amount)) } }
                        }
                    }
                    td { (group.weight) } td { (show(demand)) } td { (show(quota)) } td { (show(held)) }
                }
            }
        },
    );
    html! {
        section.card data-resource=(resource) {
            h2 { (layout::resource(resource)) small {
                (show(held)) " held of " @if let Some(parent) = parent { "a quota of " (show(parent.quota.get(resource))) } @else { (show(capacity)) }
            } }
            (vessels::draw(vessels, resource))
            @if vessels.len() <= ROWS_IN_VIEW { (table) } @else {
                details { summary { @if vessels.len() > MOST_DRAWN { "The deepest " (MOST_DRAWN) " of " } (vessels.len()) " groups" } (table) }
            }
        }
    }
}
