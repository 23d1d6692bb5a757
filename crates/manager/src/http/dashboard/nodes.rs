//! The nodes, and who has each GPU.

use std::collections::BTreeMap;
use std::time::Duration;
use weir_engine::queries::{NodeCard, NodePage, SearchNodes};

use axum::Extension;
use axum::extract::{Path, Query, State};
use futures_util::future::join_all;
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use serde_json::json;
use weir_protocol::describe::show_labels;
use weir_protocol::text::{count, printable, shorten};
use weir_protocol::units::{GPU, show_amount};
use weir_protocol::{JobId, Node};

use super::layout::{self, Frame, Page, empty, field, given, href, menu, pager, percent, sentence};
use crate::http::extract::Checked;
use crate::http::{App, cluster};

const PAGE: usize = 48;
const MOST_JOBS_NAMED: usize = 6;
const MOST_GPUS_SHOWN: usize = 64;
/// Only a node knows which of its GPUs a grant has, and a slow one must not hold the page up.
const NODE_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct View {
    search: String,
    state: String,
    from: Option<usize>,
}

struct Card {
    node: Node,
    /// With their users.
    jobs: BTreeMap<JobId, String>,
    /// Those that are held, by name.
    gpus: BTreeMap<String, JobId>,
}

pub async fn page(
    State(manager): App,
    Extension(frame): Extension<Frame>,
    Checked(Query(view)): Checked<Query<View>>,
) -> Page {
    let search = SearchNodes {
        text: view.search.clone(),
        state: given(&view.state),
        skip: view.from.unwrap_or(0),
        limit: PAGE,
    };
    let NodePage {
        cards,
        matching,
        states,
    } = manager.engine.execute(search).await?;
    let card = |NodeCard { node, jobs }| Card {
        node,
        jobs,
        gpus: BTreeMap::new(),
    };
    let mut cards: Vec<_> = cards.into_iter().map(card).collect();
    join_all(
        cards
            .iter_mut()
            .filter(|card| card.node.held.get(GPU) > 0)
            .map(async |card| {
                let grants = cluster::node_grants(
                    State(manager.clone()),
                    Checked(Path(card.node.name.clone())),
                );
                if let Ok(Ok(mut grants)) = tokio::time::timeout(NODE_PATIENCE, grants).await {
                    // The oldest wins, as a step only borrows its job's.
                    grants.0.sort_by_key(|grant| std::cmp::Reverse(grant.id));
                    card.gpus.extend(grants.0.into_iter().flat_map(|grant| {
                        grant
                            .gpus
                            .into_iter()
                            .filter_map(move |gpu| Some((gpu, grant.job?)))
                    }));
                }
            }),
    )
    .await;
    let from = |from| {
        href(
            "nodes",
            View {
                from,
                ..view.clone()
            },
        )
    };
    let next = Some(view.from.unwrap_or(0).saturating_add(PAGE)).filter(|&next| next < matching);
    frame.page("Nodes", "Nodes", html! {
        .heading #census data-live {
            h1 { "Nodes" }
            p.glance { @for (state, count) in states.iter().filter(|(_, count)| *count > 0) {
                a href=(href("nodes", [("state", state.name())])) { b { (count) } " " (state.name()) }
            } }
        }
        form.filters action="nodes" role="search" {
            (field("Name or label", "search", &view.search, "any"))
            (menu("State", "state", &view.state, [("", "Any")].into_iter().chain(states.iter().map(|(state, _)| (state.name(), state.name())))))
            button { "Search" }
        }
        #nodes data-live {
            @if states.iter().all(|(_, count)| *count == 0) {
                (empty("No nodes yet", "add one with the line that `weir token join` prints."))
            } @else if cards.is_empty() {
                (empty("No node matches", "try part of a name, or a label such as `kind=a100`."))
            }
            .cards.small { @for card in &cards { (show(card, frame.is_admin && !frame.has_pods)) } }
            (pager(view.from.map(|_| from(None)), next.map(|next| from(Some(next)))))
        }
    })
}

fn show(Card { node, jobs, gpus }: &Card, may_drain: bool) -> Markup {
    let is_drained = node.state.name().starts_with("drain");
    let body =
        json!({ "nodes": [node.name], "action": if is_drained { "resume" } else { "drain" } });
    let question = (!is_drained).then(|| {
        format!(
            "Drain {}? Its tasks finish, and it gets no more.",
            node.name
        )
    });
    let free_gpus = (node.resources.get(GPU).saturating_sub(node.held.get(GPU)) / 1000) as usize;
    let link = |job: &JobId| html! { a href={ "jobs/" (job) } { (printable(jobs.get(job).map_or("", String::as_str))) " " span.id { (job) } } };
    html! {
        section.card.node {
            .heading {
                h2 { (printable(&node.name)) " " (layout::state(node.state.name())) }
                @if may_drain {
                    button data-post="nodes/change" data-body=(body) data-confirm=[question] { @if is_drained { "Resume" } @else { "Drain" } }
                }
            }
            @if let Some(reason) = &node.reason { p.problem { (sentence(reason)) } }
            @for (name, offered) in node.resources.in_order() {
                .gauge {
                    span { (layout::resource(name)) }
                    .meter { i style={ "width:" (percent(node.held.get(name) as f64, offered as f64)) } {} }
                    span { (show_amount(name, node.held.get(name))) " of " (show_amount(name, offered)) }
                }
            }
            @if !gpus.is_empty() || free_gpus > 0 {
                ul.gpus aria-label="GPUs" {
                    @for (name, job) in gpus.iter().take(MOST_GPUS_SHOWN) {
                        li.taken title=(name) { small { "GPU " (printable(&shorten(name.trim_start_matches("GPU-"), 8))) } (link(job)) }
                    }
                    @for _ in 0..free_gpus.min(MOST_GPUS_SHOWN) { li { small { "GPU" } "free" } }
                }
            }
            @if !jobs.is_empty() {
                p.holders {
                    @for job in jobs.keys().take(MOST_JOBS_NAMED) { (link(job)) }
                    @if jobs.len() > MOST_JOBS_NAMED { span { "and " (count((jobs.len() - MOST_JOBS_NAMED) as u64, "more job")) } }
                }
            }
            @if !node.labels.is_empty() { p.labels { (printable(&shorten(&show_labels(&node.labels), 200))) } }
        }
    }
}
