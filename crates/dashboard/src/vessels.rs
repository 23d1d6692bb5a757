//! Water-filling as a picture. Each group is a vessel that is as wide as its weight, and whose area
//! is its demand, so the quotas of all groups that want more stand at one level.

use maud::{Markup, html};
use weir_protocol::Group;
use weir_protocol::units::show_amount;

use crate::widgets::{percent, short_group_name};

/// Any more vessels would each be too thin to see.
pub const MAX_DRAWN: usize = 300;
/// With any more vessels, there is no room for their names.
const MAX_NAMED: usize = 8;
/// A group of weight 0 may still have its min, so its vessel needs some width.
const WIDTH_WITHOUT_WEIGHT: f64 = 0.5;
/// The picture is this many times as high as the highest quota or holding, to leave a margin.
const MARGIN_ABOVE_WATER: f64 = 1.12;
/// The same for the deepest demand that is drawn in full.
const MARGIN_ABOVE_DEMAND: f64 = 1.08;
/// A demand is cut off at this many times the level, or it would flatten the rest of the picture.
const MAX_DEMAND_OVER_LEVEL: f64 = 1.6;

/// A group's part in one resource.
#[derive(Clone, Copy)]
pub struct Vessel<'a> {
    pub group: &'a Group,
    pub demand: u64,
    pub quota: u64,
    pub held: u64,
}

impl<'a> Vessel<'a> {
    /// The vessels of the groups that want the resource, from the shallowest to the deepest.
    pub fn all(groups: impl Iterator<Item = &'a Group>, resource: &str) -> Vec<Self> {
        let mut vessels: Vec<_> = groups
            .map(|group| Self {
                group,
                demand: group.demand.get(resource),
                quota: group.quota.get(resource),
                held: group.held.get(resource),
            })
            .filter(|vessel| vessel.demand > 0)
            .collect();
        vessels.sort_by(|a, b| a.height(a.demand).total_cmp(&b.height(b.demand)));
        vessels
    }

    fn width(&self) -> f64 {
        if self.group.weight > 0.0 {
            self.group.weight
        } else {
            WIDTH_WITHOUT_WEIGHT
        }
    }

    /// How high an amount stands in this vessel.
    fn height(&self, amount: u64) -> f64 {
        amount as f64 / self.width()
    }

    /// Whether the level sets the group's quota, and not its demand, its min or its max.
    fn is_at_level(&self, resource: &str) -> bool {
        let floor = self.group.min.get(resource);
        let ceiling = match self.group.max.0.get(resource) {
            Some(&max) => max.min(self.demand),
            None => self.demand,
        };
        self.group.weight > 0.0 && floor < self.quota && self.quota < ceiling
    }
}

/// The last of the vessels, as many as are drawn.
pub fn deepest<'a, 'b>(vessels: &'b [Vessel<'a>]) -> &'b [Vessel<'a>] {
    &vessels[vessels.len().saturating_sub(MAX_DRAWN)..]
}

pub fn legend() -> Markup {
    html! {
        p.legend {
            span { i.held {} "Held" }
            span { i.quota {} "Quota" }
            span { i.over {} "Held above quota" }
            span { i.demand {} "Demand" }
        }
    }
}

pub fn draw(vessels: &[Vessel], resource: &str) -> Markup {
    let vessels = deepest(vessels);
    let level = level(vessels, resource);
    let picture = Picture {
        resource,
        width: vessels.iter().map(Vessel::width).sum(),
        height: picture_height(vessels, level),
        has_names: vessels.len() <= MAX_NAMED,
    };
    html! {
        p.caption.dashed[level.is_some()] { (caption(vessels, resource, level)) }
        .basin.crowded[!picture.has_names] aria-hidden="true" {
            @if let Some(level) = level {
                .level style={ "bottom:" (percent(level, picture.height)) } {}
            }
            @for vessel in vessels { (picture.vessel(vessel)) }
        }
    }
}

/// The height of the water, if it holds any group back.
fn level(vessels: &[Vessel], resource: &str) -> Option<f64> {
    let at_level = vessels.iter().filter(|vessel| vessel.is_at_level(resource));
    let widest = at_level.max_by(|a, b| a.width().total_cmp(&b.width()))?;
    Some(widest.height(widest.quota))
}

fn picture_height(vessels: &[Vessel], level: Option<f64>) -> f64 {
    let highest = |amount: fn(&Vessel) -> u64| {
        let heights = vessels.iter().map(|vessel| vessel.height(amount(vessel)));
        heights.fold(0.0, f64::max)
    };
    let water = highest(|vessel| vessel.quota.max(vessel.held));
    let cut_off = level.unwrap_or(water).max(1.0) * MAX_DEMAND_OVER_LEVEL;
    let demand = highest(|vessel| vessel.demand).min(cut_off);
    (water * MARGIN_ABOVE_WATER).max(demand * MARGIN_ABOVE_DEMAND)
}

fn caption(vessels: &[Vessel], resource: &str, level: Option<f64>) -> String {
    let Some(level) = level else {
        return "No group is held back by the level".into();
    };
    let amount = show_amount(resource, level.round() as u64);
    if vessels.iter().all(|vessel| vessel.group.weight == 1.0) {
        format!("Level: {amount} each")
    } else {
        format!("Level: {amount} per unit of weight")
    }
}

/// The size of a picture, in the units of its vessels' widths and heights.
struct Picture<'a> {
    resource: &'a str,
    width: f64,
    height: f64,
    has_names: bool,
}

impl Picture<'_> {
    fn vessel(&self, vessel: &Vessel) -> Markup {
        let Vessel {
            group,
            demand,
            quota,
            held,
        } = *vessel;
        let show = |amount| show_amount(self.resource, amount);
        let up_to = |amount| format!("height:{}", percent(vessel.height(amount), self.height));
        let style = format!("flex-grow:{:.2}", vessel.width() / self.width * 100.0);
        html! {
            .vessel style=(style) title={
                (group.name) ": demand " (show(demand))
                ", quota " (show(quota)) ", held " (show(held))
            } {
                i.demand.deeper[vessel.height(demand) > self.height] style=(up_to(demand)) {}
                i.over style=(up_to(if held > quota { held } else { 0 })) {}
                i.quota style=(up_to(quota)) {}
                i.held style=(up_to(held.min(quota))) {}
                @if self.has_names { b { (short_group_name(&group.name)) } }
            }
        }
    }
}
