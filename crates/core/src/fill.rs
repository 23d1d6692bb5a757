//! Water-filling of one resource between siblings (R1), in exact integer arithmetic.

/// One sibling's terms, and afterwards its result.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vessel {
    weight: u64,
    min: u64,
    floor: u64,
    ceiling: u64,
    rising: bool,
    /// Whole units. They sum exactly.
    pub quota: u64,
    /// The quota before rounding, so that equals compare as equal when deciding who is next.
    pub exact: f64,
}

impl Vessel {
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

    fn rest_at(&mut self, quota: u64) {
        (self.quota, self.exact, self.rising) = (quota, quota as f64, false);
    }
}

/// The level `amount / weight`, at which a vessel starts or stops rising.
#[derive(Clone, Copy, Debug)]
struct Mark {
    amount: u64,
    weight: u64,
    stops: bool,
    vessel: usize,
}

/// Keeps its buffers between fills.
#[derive(Debug, Default)]
pub struct Basin {
    pub vessels: Vec<Vessel>,
    marks: Vec<Mark>,
}

impl Basin {
    pub fn fill(&mut self, capacity: u64) {
        let capacity = u128::from(capacity);
        if self.sum(|vessel| vessel.floor) > capacity {
            for vessel in &mut self.vessels {
                (vessel.weight, vessel.ceiling, vessel.floor) = (vessel.min, vessel.floor, 0);
            }
        }
        if self.sum(|vessel| vessel.ceiling) <= capacity {
            self.vessels
                .iter_mut()
                .for_each(|vessel| vessel.rest_at(vessel.ceiling));
            return;
        }
        let (left, weights) = self.raise_level(capacity);
        // Carrying each remainder to the next makes the sum exact, and keeps every quota within one unit.
        let mut carry = 0;
        for vessel in self.vessels.iter_mut().filter(|vessel| vessel.rising) {
            let part = left * u128::from(vessel.weight);
            vessel.exact = part as f64 / weights as f64;
            vessel.quota = ((part + carry) / weights) as u64;
            carry = (part + carry) % weights;
        }
    }

    fn sum(&self, of: impl Fn(&Vessel) -> u64) -> u128 {
        self.vessels
            .iter()
            .map(|vessel| u128::from(of(vessel)))
            .sum()
    }

    /// Passes marks until the next would overflow the basin. Returns what is left for the vessels that are
    /// still rising, and their total weight.
    fn raise_level(&mut self, capacity: u128) -> (u128, u128) {
        let mut left = capacity - self.sum(|vessel| vessel.floor);
        let mut weights = 0;
        self.marks.clear();
        for (index, vessel) in self.vessels.iter_mut().enumerate() {
            vessel.rest_at(vessel.floor);
            if vessel.floor == vessel.ceiling {
                continue;
            }
            let stop = Mark {
                amount: vessel.ceiling,
                weight: vessel.weight,
                stops: true,
                vessel: index,
            };
            self.marks.push(stop);
            if vessel.floor == 0 {
                vessel.rising = true;
                weights += u128::from(vessel.weight);
            } else {
                self.marks.push(Mark {
                    amount: vessel.floor,
                    stops: false,
                    ..stop
                });
            }
        }
        let scaled = |a: &Mark, b: &Mark| u128::from(a.amount) * u128::from(b.weight);
        self.marks
            .sort_unstable_by(|a, b| scaled(a, b).cmp(&scaled(b, a)));
        for mark in &self.marks {
            let (amount, weight) = (u128::from(mark.amount), u128::from(mark.weight));
            // The right side always fits, so a saturated left side still compares correctly.
            if weights.saturating_mul(amount) >= left * weight {
                break;
            }
            if mark.stops {
                self.vessels[mark.vessel].rest_at(mark.amount);
                (left, weights) = (left - amount, weights - weight);
            } else {
                self.vessels[mark.vessel].rising = true;
                (left, weights) = (left + amount, weights + weight);
            }
        }
        (left, weights)
    }
}
