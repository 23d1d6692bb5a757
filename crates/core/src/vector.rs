//! Amounts of resources as dense vectors, which keep names out of the hot paths.

use std::ops::{AddAssign, SubAssign};

/// A position in a [`Vector`].
pub type Resource = usize;

/// Few clusters have more resources than this, and arithmetic on a fixed number needs no loop or
/// allocation.
const USUAL: usize = 4;

/// One value for each resource. Those past the end are zero, so new resources need no resizing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Vector<T = u64> {
    usual: [T; USUAL],
    #[expect(
        clippy::box_collection,
        reason = "it is nearly always absent, and so takes one word"
    )]
    further: Option<Box<Vec<T>>>,
}

impl<T: Copy + Default + PartialEq> Vector<T> {
    fn further(&self) -> &[T] {
        self.further.as_deref().map_or(&[], Vec::as_slice)
    }

    pub fn get(&self, resource: Resource) -> T {
        match self.usual.get(resource) {
            Some(&value) => value,
            None => self
                .further()
                .get(resource - USUAL)
                .copied()
                .unwrap_or_default(),
        }
    }

    pub fn at(&mut self, resource: Resource) -> &mut T {
        #[cold]
        fn grown<T: Copy + Default>(further: &mut Vec<T>, place: usize) -> &mut T {
            further.resize(further.len().max(place + 1), T::default());
            &mut further[place]
        }
        match self.usual.get_mut(resource) {
            Some(value) => value,
            None => grown(self.further.get_or_insert_default(), resource - USUAL),
        }
    }

    /// The resources that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, T)> + Clone + '_ {
        (0..USUAL + self.further().len())
            .map(|r| (r, self.get(r)))
            .filter(|&(_, value)| value != T::default())
    }

    pub fn is_zero(&self) -> bool {
        self.all(self, |own, _| own == T::default())
    }

    /// Equality that ignores trailing zeros.
    pub fn same(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }

    /// Whether `holds` is true of each value and the other vector's. It must be true wherever this
    /// vector's value is zero, as those values may be skipped.
    #[inline(always)]
    fn all(&self, other: &Self, holds: impl Fn(T, T) -> bool) -> bool {
        (0..USUAL).fold(true, |all, r| all & holds(self.usual[r], other.usual[r]))
            && (self.further.is_none() || self.all_further(other, holds))
    }

    #[cold]
    fn all_further(&self, other: &Self, holds: impl Fn(T, T) -> bool) -> bool {
        (USUAL..)
            .zip(self.further())
            .all(|(r, &own)| holds(own, other.get(r)))
    }

    /// Combines each value with the other's. Two zeros must give zero.
    #[inline(always)]
    fn combined(&self, other: &Self, with: impl Fn(T, T) -> T) -> Self {
        let usual = std::array::from_fn(|r| with(self.usual[r], other.usual[r]));
        let has_further = self.further.is_some() || other.further.is_some();
        Self {
            usual,
            further: has_further.then(|| self.further_combined(other, with).into()),
        }
    }

    #[cold]
    fn further_combined(&self, other: &Self, with: impl Fn(T, T) -> T) -> Vec<T> {
        let places = USUAL..USUAL + self.further().len().max(other.further().len());
        places.map(|r| with(self.get(r), other.get(r))).collect()
    }
}

impl Vector {
    #[inline]
    pub fn fits_in(&self, room: &Self) -> bool {
        self.all(room, |amount, room| amount <= room)
    }

    #[inline]
    pub fn overlaps(&self, other: &Self) -> bool {
        !self.all(other, |own, other| own == 0 || other == 0)
    }

    /// How many of `self` fit in `room`.
    pub fn count_in(&self, room: &Self) -> u64 {
        self.iter()
            .map(|(resource, amount)| room.get(resource) / amount)
            .min()
            .unwrap_or(0)
    }

    /// Adds or takes away a multiple of `other`.
    #[inline]
    pub fn shift(&mut self, other: &Self, count: i64) {
        *self = self.combined(other, |own, amount| {
            own.strict_add_signed(amount as i64 * count)
        });
    }

    #[inline]
    pub fn times(&self, count: u64) -> Self {
        self.combined(self, |amount, _| amount.saturating_mul(count))
    }

    #[inline]
    pub fn plus(mut self, other: &Self) -> Self {
        self += other;
        self
    }

    /// The lesser of each resource.
    #[inline]
    pub fn capped(&self, cap: &Self) -> Self {
        self.combined(cap, u64::min)
    }

    /// The greater of each resource.
    #[inline]
    pub fn raised_to(&self, floor: &Self) -> Self {
        self.combined(floor, u64::max)
    }

    /// Subtracts, stopping at zero.
    #[inline]
    pub fn less(&self, other: &Self) -> Self {
        self.combined(other, u64::saturating_sub)
    }

    /// The largest fraction of `whole` that `self` has of any one resource.
    pub fn dominant_share(&self, whole: &Self) -> f64 {
        let known = self.iter().filter(|&(resource, _)| whole.get(resource) > 0);
        known
            .map(|(resource, amount)| amount as f64 / whole.get(resource) as f64)
            .fold(0.0, f64::max)
    }
}

impl<T: Copy + Default + PartialEq> FromIterator<(Resource, T)> for Vector<T> {
    fn from_iter<I: IntoIterator<Item = (Resource, T)>>(entries: I) -> Self {
        let mut vector = Self::default();
        for (resource, value) in entries {
            if value != T::default() {
                *vector.at(resource) = value;
            }
        }
        vector
    }
}

impl AddAssign<&Self> for Vector {
    fn add_assign(&mut self, other: &Self) {
        *self = self.combined(other, |own, amount| own + amount);
    }
}

impl SubAssign<&Self> for Vector {
    fn sub_assign(&mut self, other: &Self) {
        *self = self.combined(other, |own, amount| own - amount);
    }
}
