//! The quotas that other weights and minimums would give. It changes nothing.

use std::collections::BTreeMap;
use weir_engine::queries::{Capacity, Groups};

use axum::Extension;
use axum::extract::{Query, State};
use maud::{Markup, html};
use weir_config::{weight, words};
use weir_core::{Amounts, Rules, parent_name};
use weir_protocol::text::shorten;
use weir_protocol::units::{MEM, parse_amount, show_amount};
use weir_protocol::{Error, Group, Resources};

use super::layout::{self, Frame, Page, empty, given, menu, problem};
use super::vessels::{self, MOST_DRAWN, Vessel};
use crate::http::App;
use crate::http::extract::Checked;

/// `weight GROUP` and `min RESOURCE GROUP`, for those that are filled in, and `demand`.
type Fields = BTreeMap<String, String>;

/// Also as the lines that would go in the configuration.
fn changed_rules(rules: &Rules, fields: &Fields) -> Result<(Rules, String), Error> {
    let (mut groups, mut lines) = (rules.groups().clone(), BTreeMap::<&str, Vec<String>>::new());
    let mut sums = BTreeMap::<(&str, &str), u64>::new();
    for (parent, group) in rules
        .groups()
        .iter()
        .filter_map(|(name, group)| Some((parent_name(name)?, group)))
    {
        group
            .min
            .iter()
            .for_each(|(resource, min)| *sums.entry((parent, resource)).or_default() += min);
    }
    // A minimum that is only its children's sum follows them.
    for (name, group) in &mut groups {
        group
            .min
            .retain(|resource, min| sums.get(&(name, resource)) != Some(min));
    }
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    for (key, text) in fields
        .iter()
        .filter_map(|(key, text)| Some((key, given(text)?)))
    {
        if let Some(name) = key.strip_prefix("weight ") {
            let number = text.parse().map_err(|_| {
                Error::invalid(
                    format!("`{}` is not a weight", shorten(&text, 40)),
                    "use a number, such as 2 or 0.5",
                )
            })?;
            groups.entry(name.into()).or_default().weight = weight(&number)?;
            lines
                .entry(name)
                .or_default()
                .push(format!("weight = {number}"));
        } else if let Some((resource, name)) = key
            .strip_prefix("min ")
            .and_then(|rest| rest.split_once(' '))
        {
            let amount = parse_amount(resource, &text)?;
            groups
                .entry(name.into())
                .or_default()
                .min
                .insert(resource.into(), amount);
            let value = if resource == MEM {
                quoted(&text)
            } else {
                show_amount(resource, amount)
            };
            let key = if resource.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                resource.into()
            } else {
                quoted(resource)
            };
            lines
                .entry(name)
                .or_default()
                .push(format!("min.{key} = {value}"));
        }
    }
    groups
        .keys()
        .try_for_each(|name| weir_protocol::text::check_group_name(name))?;
    let tables: Vec<_> = lines
        .iter()
        .map(|(name, lines)| format!("[groups.{}]\n{}\n", quoted(name), lines.join("\n")))
        .collect();
    Ok((
        Rules::new(rules.policy.clone(), groups).map_err(|fault| words::rules_fault(&fault))?,
        tables.join("\n"),
    ))
}

/// What each group wants apart from those below it. If `greedy`, each that has none below wants everything.
fn own_demands(groups: &[Group], capacity: &Resources, greedy: bool) -> BTreeMap<String, Amounts> {
    let mut own: BTreeMap<_, _> = groups
        .iter()
        .map(|group| {
            (
                group.name.clone(),
                if greedy { capacity } else { &group.demand }.0.clone(),
            )
        })
        .collect();
    for child in groups {
        for (resource, amount) in parent_name(&child.name)
            .and_then(|parent| own.get_mut(parent))
            .into_iter()
            .flatten()
        {
            let theirs = child
                .demand
                .get(resource)
                .min(child.max.0.get(resource).copied().unwrap_or(u64::MAX));
            *amount = if greedy {
                0
            } else {
                amount.saturating_sub(theirs)
            };
        }
    }
    own
}

pub async fn page(
    State(manager): App,
    Extension(frame): Extension<Frame>,
    Checked(Query(fields)): Checked<Query<Fields>>,
) -> Page {
    let (groups, capacity) = tokio::try_join!(
        manager.engine.execute(Groups),
        manager.engine.execute(Capacity)
    )?;
    let is_idle = groups
        .iter()
        .all(|group| group.demand.0.values().all(|&amount| amount == 0));
    let greedy = fields
        .get("demand")
        .map_or(is_idle, |demand| demand == "all");
    let (demands, rules) = (
        own_demands(&groups, &capacity, greedy),
        &manager.config().rules,
    );
    let quotas = |rules: &Rules| {
        words::groups(
            weir_core::quotas(rules, &capacity.0, &demands),
            rules,
            &capacity.0,
        )
    };
    let (tried, before) = (changed_rules(rules, &fields), quotas(rules));
    let after = quotas(tried.as_ref().map_or(rules, |(rules, _)| rules));
    let resources: Vec<_> = capacity
        .in_order()
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    let headings = resources
        .iter()
        .map(|name| layout::resource(name))
        .flat_map(|name| [format!("{name} min"), format!("{name} quota")]);
    let headings: Vec<_> = ["Group".into(), "Weight".into()]
        .into_iter()
        .chain(headings)
        .collect();
    let top = after
        .iter()
        .filter(|group| parent_name(&group.name).is_none());
    frame.page("What if", "What if", html! {
        h1 { "What if" }
        p.lead { "Try other weights and minimums, and see the quotas that they would give. Nothing here changes the cluster." }
        @if groups.is_empty() || resources.is_empty() {
            (empty("There is nothing to share yet", "it takes a node that is up, and a group: name one in the configuration, or with `weir submit --group`."))
        } @else {
            form #trial data-live data-as-typed action="what-if" {
                .filters {
                    (menu("Demand", "demand", if greedy { "all" } else { "now" }, [("now", "As it is now"), ("all", "Every group wants everything")]))
                    button { "Show quotas" } a.button href="what-if" { "Reset" }
                }
                div { @if let Err(error) = &tried { (problem(error)) } }
                (layout::table("Groups", "figures", &headings.iter().map(String::as_str).collect::<Vec<_>>(), html! {
                    @for old in before.iter().take(MOST_DRAWN) { (row(old, after.iter().find(|new| new.name == old.name).unwrap_or(old), &resources, &fields)) }
                }))
                @if before.len() > MOST_DRAWN { p.lead { "These are the first " (MOST_DRAWN) " groups. For others, use " code { "weir quota" } "." } }
                .cards.small {
                    @for (name, vessels) in resources.iter().map(|name| (name, Vessel::all(top.clone(), name))).filter(|(_, vessels)| !vessels.is_empty()) {
                        section.card { h2 { (layout::resource(name)) } (vessels::draw(&vessels, name)) }
                    }
                }
                @if let Some((_, lines)) = tried.as_ref().ok().filter(|(_, lines)| !lines.is_empty()) {
                    section.card { p { "To keep this, set these in the configuration and run " code { "weir reload" } "." } pre { (lines) } }
                }
            }
        }
    })
}

fn row(old: &Group, new: &Group, resources: &[&str], fields: &Fields) -> Markup {
    let input = |what: &str, present: String| {
        let name = format!("{what} {}", old.name);
        html! { input type="text" name=(name) value=[fields.get(&name)] placeholder=(present) aria-label=(name) size="5" autocomplete="off"; }
    };
    html! {
        tr {
            th scope="row" { (old.name) }
            td { (input("weight", old.weight.to_string())) }
            @for resource in resources {
                @let [from, to] = [old, new].map(|group| show_amount(resource, group.quota.get(resource)));
                td { (input(&format!("min {resource}"), show_amount(resource, old.min.get(resource)))) }
                td { @if from == to { (to) } @else { s { (from) } " " mark { (to) } } }
            }
        }
    }
}
