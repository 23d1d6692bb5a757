//! The nodes, and who has each GPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use serde_json::json;
use weir_engine::queries::{NodeCard, NodePage, SearchNodes};
use weir_protocol::describe::show_labels;
use weir_protocol::text::{count, printable, shorten};
use weir_protocol::units::{GPU, scale, show_amount};
use weir_protocol::{JobId, Node, NodeGrant, NodeState};

use crate::layout::Viewer;
use crate::widgets::{
    empty, field, filled_in, href, menu, meter, pager, resource_title, sentence, state_badge,
};

/// Bounds how many agents each refresh of the page asks for their grants.
const NODES_IN_A_PAGE: usize = 48;
/// A card only counts any further jobs, so that it stays small.
const MAX_JOBS_NAMED: usize = 6;
/// A node may declare any number of GPUs, and each one shown is an element of the page.
const MAX_GPUS_SHOWN: usize = 64;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct View {
    search: String,
    state: String,
    /// How many matching nodes are on earlier pages.
    from: Option<usize>,
}

impl View {
    pub fn query(&self) -> SearchNodes {
        SearchNodes {
            text: self.search.clone(),
            state: filled_in(&self.state),
            skip: self.from.unwrap_or(0),
            limit: NODES_IN_A_PAGE,
        }
    }

    fn href_of_page(&self, from: Option<usize>) -> String {
        let mut view = self.clone();
        view.from = from;
        href("nodes", view)
    }
}

/// `grants` has a list for each of the cards, in their order. They serve only to say which job has
/// which GPU, so a list may be empty.
pub fn page(viewer: &Viewer, view: &View, nodes: &NodePage, grants: &[Vec<NodeGrant>]) -> String {
    let next = view.from.unwrap_or(0).saturating_add(NODES_IN_A_PAGE);
    let first_page = view.from.map(|_| view.href_of_page(None));
    let next_page = (next < nodes.matching).then(|| view.href_of_page(Some(next)));
    let mut state_choices = vec![("", "Any")];
    for (state, _) in &nodes.states {
        state_choices.push((state.name(), state.name()));
    }
    let may_drain = viewer.is_admin && !viewer.has_pods;
    let main = html! {
        .heading #census data-live {
            h1 { "Nodes" }
            p.glance {
                @for (state, count) in nodes.states.iter().filter(|(_, count)| *count > 0) {
                    a href=(href("nodes", [("state", state.name())])) {
                        b { (count) } " " (state.name())
                    }
                }
            }
        }
        form.filters action="nodes" role="search" {
            (field("Name or label", "search", &view.search, "any"))
            (menu("State", "state", &view.state, state_choices))
            button { "Search" }
        }
        #nodes data-live {
            @if nodes.states.iter().all(|(_, count)| *count == 0) {
                (empty("No nodes yet", "add one with the line that `weir token join` prints."))
            } @else if nodes.cards.is_empty() {
                (empty("No node matches", "try part of a name, or a label such as `kind=a100`."))
            }
            .cards.small {
                @for (node, grants) in nodes.cards.iter().zip(grants) {
                    (card(node, grants, may_drain))
                }
            }
            (pager(first_page, next_page))
        }
    };
    viewer.page("Nodes", "Nodes", main)
}

fn card(card: &NodeCard, grants: &[NodeGrant], may_drain: bool) -> Markup {
    let NodeCard { node, jobs } = card;
    let unnamed_jobs = jobs.len().saturating_sub(MAX_JOBS_NAMED) as u64;
    html! {
        section.card.node {
            .heading {
                h2 { (printable(&node.name)) " " (state_badge(node.state.name())) }
                @if may_drain { (drain_button(node)) }
            }
            @if let Some(reason) = &node.reason { p.problem { (sentence(reason)) } }
            @for (name, offered) in node.resources.in_order() {
                @let held = node.held.get(name);
                .gauge {
                    span { (resource_title(name)) }
                    (meter(held, offered))
                    span { (show_amount(name, held)) " of " (show_amount(name, offered)) }
                }
            }
            (gpu_list(card, grants))
            @if !jobs.is_empty() {
                p.holders {
                    @for &job in jobs.keys().take(MAX_JOBS_NAMED) { (job_link(card, job)) }
                    @if unnamed_jobs > 0 { span { "and " (count(unnamed_jobs, "more job")) } }
                }
            }
            @if !node.labels.is_empty() {
                p.labels { (printable(&shorten(&show_labels(&node.labels), 200))) }
            }
        }
    }
}

fn drain_button(node: &Node) -> Markup {
    let body = |action: &str| json!({ "nodes": [node.name], "action": action });
    html! {
        @if matches!(node.state, NodeState::Draining | NodeState::Drained) {
            button data-post="nodes/change" data-body=(body("resume")) { "Resume" }
        } @else {
            button data-post="nodes/change" data-body=(body("drain"))
                data-confirm={ "Drain " (node.name) "? Its tasks finish, and it gets no more." }
                { "Drain" }
        }
    }
}

fn gpu_list(card: &NodeCard, grants: &[NodeGrant]) -> Markup {
    let node = &card.node;
    let taken = jobs_by_gpu(grants);
    let free = node.resources.get(GPU).saturating_sub(node.held.get(GPU)) / scale(GPU);
    html! {
        @if !taken.is_empty() || free > 0 {
            ul.gpus aria-label="GPUs" {
                @for (name, &job) in taken.iter().take(MAX_GPUS_SHOWN) {
                    li.taken title=(name) {
                        small { "GPU " (printable(&shorten(name.trim_start_matches("GPU-"), 8))) }
                        (job_link(card, job))
                    }
                }
                @for _ in 0..MAX_GPUS_SHOWN.min(free as usize) { li { small { "GPU" } "free" } }
            }
        }
    }
}

/// Where two grants have a GPU, the older one counts, as a step only borrows its job's.
fn jobs_by_gpu(grants: &[NodeGrant]) -> BTreeMap<&str, JobId> {
    let mut newest_first: Vec<_> = grants.iter().collect();
    newest_first.sort_by_key(|grant| Reverse(grant.id));
    let mut jobs = BTreeMap::new();
    for grant in newest_first {
        if let Some(job) = grant.job {
            jobs.extend(grant.gpus.iter().map(|gpu| (gpu.as_str(), job)));
        }
    }
    jobs
}

fn job_link(card: &NodeCard, job: JobId) -> Markup {
    let user = card.jobs.get(&job).map_or("", String::as_str);
    html! { a href={ "jobs/" (job) } { (printable(user)) " " span.id { (job) } } }
}
