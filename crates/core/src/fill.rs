//! Water-filling of one resource between siblings (R1), in exact integer arithmetic.
//!
//! Each sibling's quota is its weight times a common level, kept between a floor and a ceiling. The
//! level is raised until the capacity is used up.

/// One sibling's terms, and afterwards its result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sibling {
    weight: u64,
    min: u64,
    floor: u64,
    ceiling: u64,
    /// The quota is between the floor and the ceiling, and so grows with the level.
    rising: bool,
    /// The quota in whole units. These sum exactly.
    pub quota: u64,
    /// The quota before rounding, so that equals compare as equal when deciding who is next.
    pub exact: f64,
}

impl Sibling {
    /// `demand` is already capped by the group's `max`.
    pub fn new(weight: u64, min: u64, demand: u64) -> Self {
        let floor = min.min(demand);
        Self {
            weight,
            min,
            floor,
            ceiling: if weight == 0 { floor } else { demand },
            ..Self::default()
        }
    }

    fn fix_at(&mut self, quota: u64) {
        self.quota = quota;
        self.exact = quota as f64;
        self.rising = false;
    }
}

/// The level `amount / weight`, at which a sibling's quota starts or stops rising.
#[derive(Clone, Copy, Debug)]
struct Breakpoint {
    amount: u64,
    weight: u64,
    stops: bool,
    sibling: usize,
}

/// The siblings of one division. The buffers are kept from one division to the next.
#[derive(Debug, Default)]
pub struct WaterFill {
    pub siblings: Vec<Sibling>,
    breakpoints: Vec<Breakpoint>,
}

impl WaterFill {
    /// Divides the capacity, and leaves each sibling's result in `siblings`.
    pub fn fill(&mut self, capacity: u64) {
        let capacity = u128::from(capacity);
        if self.sum(|sibling| sibling.floor) > capacity {
            // The minimums do not fit, so they are divided with each `min` as the weight.
            for sibling in &mut self.siblings {
                sibling.weight = sibling.min;
                sibling.ceiling = sibling.floor;
                sibling.floor = 0;
            }
        }
        if self.sum(|sibling| sibling.ceiling) <= capacity {
            for sibling in &mut self.siblings {
                sibling.fix_at(sibling.ceiling);
            }
            return;
        }
        let (left, weights) = self.raise_level(capacity);
        // Carrying each remainder to the next makes the sum exact, and keeps every quota within one
        // unit.
        let mut carry = 0;
        for sibling in self.siblings.iter_mut().filter(|sibling| sibling.rising) {
            let part = left * u128::from(sibling.weight);
            sibling.exact = part as f64 / weights as f64;
            sibling.quota = ((part + carry) / weights) as u64;
            carry = (part + carry) % weights;
        }
    }

    fn sum(&self, of: impl Fn(&Sibling) -> u64) -> u128 {
        self.siblings
            .iter()
            .map(|sibling| u128::from(of(sibling)))
            .sum()
    }

    /// Raises the level past each breakpoint that the capacity allows. Returns what is left for the
    /// siblings that are still rising, and their total weight.
    fn raise_level(&mut self, capacity: u128) -> (u128, u128) {
        let mut left = capacity - self.sum(|sibling| sibling.floor);
        let mut weights = 0;
        self.breakpoints.clear();
        for (index, sibling) in self.siblings.iter_mut().enumerate() {
            sibling.fix_at(sibling.floor);
            if sibling.floor == sibling.ceiling {
                continue;
            }
            let stop = Breakpoint {
                amount: sibling.ceiling,
                weight: sibling.weight,
                stops: true,
                sibling: index,
            };
            self.breakpoints.push(stop);
            if sibling.floor == 0 {
                sibling.rising = true;
                weights += u128::from(sibling.weight);
            } else {
                self.breakpoints.push(Breakpoint {
                    amount: sibling.floor,
                    stops: false,
                    ..stop
                });
            }
        }
        let scaled = |a: &Breakpoint, b: &Breakpoint| u128::from(a.amount) * u128::from(b.weight);
        self.breakpoints
            .sort_unstable_by(|a, b| scaled(a, b).cmp(&scaled(b, a)));
        for breakpoint in &self.breakpoints {
            let amount = u128::from(breakpoint.amount);
            let weight = u128::from(breakpoint.weight);
            // The right side always fits, so a saturated left side still compares correctly.
            if weights.saturating_mul(amount) >= left * weight {
                break;
            }
            if breakpoint.stops {
                self.siblings[breakpoint.sibling].fix_at(breakpoint.amount);
                left -= amount;
                weights -= weight;
            } else {
                self.siblings[breakpoint.sibling].rising = true;
                left += amount;
                weights += weight;
            }
        }
        (left, weights)
    }
}
