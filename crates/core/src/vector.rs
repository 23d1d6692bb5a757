//! Resources as dense vectors, and the catalogue that maps their names to places in them.

use std::ops::{AddAssign, SubAssign};

use smallvec::SmallVec;

use crate::{Amounts, MAX_RESOURCE_NAMES};

/// A place in a [`Vector`].
pub type Resource = usize;

/// One value for each resource. Those past the end are zero, so new resources need no resizing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Vector<T = u64>(SmallVec<[T; 4]>);

impl<T: Copy + Default + PartialEq> Vector<T> {
    pub fn get(&self, resource: Resource) -> T {
        self.0.get(resource).copied().unwrap_or_default()
    }

    pub fn at(&mut self, resource: Resource) -> &mut T {
        if resource >= self.0.len() {
            self.0.resize(resource + 1, T::default());
        }
        &mut self.0[resource]
    }

    /// The resources that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Resource, T)> + Clone + '_ {
        self.0.iter().copied().enumerate().filter(|&(_, value)| value != T::default())
    }

    pub fn is_zero(&self) -> bool {
        self.iter().next().is_none()
    }

    /// Equality that ignores trailing zeros.
    pub fn same(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Vector {
    pub fn fits_in(&self, room: &Self) -> bool {
        self.iter().all(|(resource, amount)| amount <= room.get(resource))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.iter().any(|(resource, _)| other.get(resource) > 0)
    }

    /// How many of `self` fit in `room`.
    pub fn count_in(&self, room: &Self) -> u64 {
        self.iter().map(|(resource, amount)| room.get(resource) / amount).min().unwrap_or(0)
    }

    /// Adds or takes away a multiple of `other`.
    pub fn shift(&mut self, other: &Self, count: i64) {
        for (resource, amount) in other.iter() {
            let own = self.at(resource);
            *own = own.strict_add_signed(amount as i64 * count);
        }
    }

    pub fn times(&self, count: u64) -> Self {
        Self(self.0.iter().map(|amount| amount.saturating_mul(count)).collect())
    }

    pub fn plus(mut self, other: &Self) -> Self {
        self += other;
        self
    }

    /// The lesser of each resource.
    pub fn capped(&self, cap: &Self) -> Self {
        Self(self.0.iter().enumerate().map(|(resource, &amount)| amount.min(cap.get(resource))).collect())
    }

    /// The subtraction that stops at zero.
    pub fn less(&self, other: &Self) -> Self {
        Self(self.0.iter().enumerate().map(|(r, amount)| amount.saturating_sub(other.get(r))).collect())
    }

    /// The largest fraction of `whole` that `self` has of any one resource.
    pub fn dominant_share(&self, whole: &Self) -> f64 {
        let known = self.iter().filter(|&(resource, _)| whole.get(resource) > 0);
        known.map(|(resource, amount)| amount as f64 / whole.get(resource) as f64).fold(0.0, f64::max)
    }
}

impl<T: Copy + Default + PartialEq> FromIterator<(Resource, T)> for Vector<T> {
    fn from_iter<I: IntoIterator<Item = (Resource, T)>>(entries: I) -> Self {
        let mut vector = Self::default();
        for (resource, value) in entries.into_iter().filter(|&(_, value)| value != T::default()) {
            *vector.at(resource) = value;
        }
        vector
    }
}

impl AddAssign<&Self> for Vector {
    fn add_assign(&mut self, other: &Self) {
        other.iter().for_each(|(resource, amount)| *self.at(resource) += amount);
    }
}

impl SubAssign<&Self> for Vector {
    fn sub_assign(&mut self, other: &Self) {
        other.iter().for_each(|(resource, amount)| *self.at(resource) -= amount);
    }
}

#[derive(Debug)]
pub struct Catalog(Vec<String>);

impl Default for Catalog {
    fn default() -> Self {
        Self(vec!["cpu".into(), "mem".into()])
    }
}

impl Catalog {
    /// CPU and memory come first. Whatever follows, only some nodes have.
    pub const ORDINARY: usize = 2;

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn name(&self, resource: Resource) -> String {
        self.0[resource].clone()
    }

    pub fn find(&self, name: &str) -> Option<Resource> {
        self.0.iter().position(|known| known == name)
    }

    pub fn has_room_for(&self, amounts: &Amounts) -> bool {
        let new = amounts.keys().filter(|name| self.find(name).is_none()).count();
        new == 0 || self.0.len() + new <= MAX_RESOURCE_NAMES
    }

    pub fn intern(&mut self, name: &str) -> Resource {
        self.find(name).unwrap_or_else(|| {
            self.0.push(name.to_owned());
            self.0.len() - 1
        })
    }

    pub fn vector(&mut self, amounts: &Amounts) -> Vector {
        let present = amounts.iter().filter(|&(_, &amount)| amount > 0);
        present.map(|(name, &amount)| (self.intern(name), amount)).collect()
    }

    pub fn amounts(&self, vector: &Vector) -> Amounts {
        vector.iter().map(|(resource, amount)| (self.name(resource), amount)).collect()
    }

    pub fn amount_of(&self, vector: &Vector, name: &str) -> u64 {
        self.find(name).map_or(0, |resource| vector.get(resource))
    }
}
