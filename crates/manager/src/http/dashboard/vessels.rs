//! Water-filling as a picture. A vessel is as wide as its weight, and its area is its demand, so the quotas of all that
//! want more stand at one level.

use maud::{Markup, html};
use weir_protocol::Group;
use weir_protocol::units::show_amount;

use super::layout::{href, percent};

pub const MOST_DRAWN: usize = 300;
const MOST_NAMED: usize = 8;

#[derive(Clone, Copy)]
pub struct Vessel<'a> {
    pub group: &'a Group,
    pub demand: u64,
    pub quota: u64,
    pub held: u64,
}

impl<'a> Vessel<'a> {
    /// Those that want the resource, from the shallowest to the deepest.
    pub fn all(groups: impl Iterator<Item = &'a Group>, resource: &str) -> Vec<Self> {
        let vessel = |group: &'a Group| {
            let [demand, quota, held] =
                [&group.demand, &group.quota, &group.held].map(|amounts| amounts.get(resource));
            Self {
                group,
                demand,
                quota,
                held,
            }
        };
        let mut all: Vec<_> = groups
            .map(vessel)
            .filter(|vessel| vessel.demand > 0)
            .collect();
        all.sort_by(|a, b| a.height(a.demand).total_cmp(&b.height(b.demand)));
        all
    }

    fn width(&self) -> f64 {
        if self.group.weight > 0.0 {
            self.group.weight
        } else {
            0.5
        }
    }

    fn height(&self, amount: u64) -> f64 {
        amount as f64 / self.width()
    }

    /// Whether it is the level that sets its quota, and not its demand or a bound.
    fn is_at_level(&self, resource: &str) -> bool {
        let Group {
            min, max, weight, ..
        } = self.group;
        *weight > 0.0
            && self.quota > min.get(resource)
            && self.quota
                < max
                    .0
                    .get(resource)
                    .map_or(self.demand, |&max| max.min(self.demand))
    }
}

pub fn legend() -> Markup {
    html! {
        p.legend { @for (class, text) in [("held", "Held"), ("quota", "Quota"), ("over", "Held above quota"), ("demand", "Demand")] {
            span { i class=(class) {} (text) }
        } }
    }
}

pub fn draw(vessels: &[Vessel], resource: &str) -> Markup {
    let vessels = &vessels[vessels.len().saturating_sub(MOST_DRAWN)..];
    let level = vessels
        .iter()
        .filter(|vessel| vessel.is_at_level(resource))
        .max_by(|a, b| a.width().total_cmp(&b.width()));
    let level = level.map(|vessel| vessel.height(vessel.quota));
    let highest = |amount: fn(&Vessel) -> u64| {
        vessels
            .iter()
            .map(|vessel| vessel.height(amount(vessel)))
            .fold(0.0, f64::max)
    };
    let water = highest(|vessel| vessel.quota.max(vessel.held));
    let top = (water * 1.12)
        .max(highest(|vessel| vessel.demand).min(level.unwrap_or(water).max(1.0) * 1.6) * 1.08);
    let (widths, is_named) = (
        vessels.iter().map(Vessel::width).sum::<f64>(),
        vessels.len() <= MOST_NAMED,
    );
    let caption = level.map(|level| {
        let each = if vessels.iter().all(|vessel| vessel.group.weight == 1.0) {
            "each"
        } else {
            "per unit of weight"
        };
        format!(
            "Level: {} {each}",
            show_amount(resource, level.round() as u64)
        )
    });
    html! {
        p.caption.dashed[caption.is_some()] { (caption.as_deref().unwrap_or("No group is held back by the level")) }
        .basin.crowded[!is_named] aria-hidden="true" {
            @if let Some(level) = level { .level style={ "bottom:" (percent(level, top)) } {} }
            @for vessel in vessels {
                @let [demand, quota, held] = [vessel.demand, vessel.quota, vessel.held].map(|amount| show_amount(resource, amount));
                @let up = |amount| format!("height:{}", percent(vessel.height(amount), top));
                .vessel style={ "flex-grow:" (format!("{:.2}", vessel.width() / widths * 100.0)) }
                    title={ (vessel.group.name) ": demand " (demand) ", quota " (quota) ", held " (held) } {
                    i.demand.deeper[vessel.height(vessel.demand) > top] style=(up(vessel.demand)) {}
                    i.over style=(up(if vessel.held > vessel.quota { vessel.held } else { 0 })) {}
                    i.quota style=(up(vessel.quota)) {}
                    i.held style=(up(vessel.held.min(vessel.quota))) {}
                    @if is_named { b { (vessel.group.name.rsplit('/').next().unwrap_or_default()) } }
                }
            }
        }
    }
}

/// It leads to the groups below it, or else to its jobs.
pub fn group_link(name: &str, has_children: bool) -> Markup {
    html! { a href=(href(if has_children { "." } else { "jobs" }, [("group", name)])) { (name) @if has_children { "/" } } }
}
