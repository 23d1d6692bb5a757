//! The catalogue of resources, which maps their names to positions in a [`Vector`].

use crate::vector::{Resource, Vector};
use crate::{Amounts, MAX_RESOURCE_NAMES};

#[derive(Debug)]
pub struct Catalog(Vec<String>);

impl Default for Catalog {
    fn default() -> Self {
        Self(vec!["cpu".into(), "mem".into()])
    }
}

impl Catalog {
    /// CPU and memory take the first positions. Only some nodes have the resources that follow.
    pub const ORDINARY: usize = 2;
    pub const CPU: Resource = 0;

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
        let new = amounts
            .keys()
            .filter(|name| self.find(name).is_none())
            .count();
        new == 0 || self.0.len() + new <= MAX_RESOURCE_NAMES
    }

    /// Finds a resource by its name, and adds it if it is new.
    pub fn intern(&mut self, name: &str) -> Resource {
        if let Some(resource) = self.find(name) {
            return resource;
        }
        self.0.push(name.to_owned());
        self.0.len() - 1
    }

    pub fn vector(&mut self, amounts: &Amounts) -> Vector {
        let present = amounts.iter().filter(|&(_, &amount)| amount > 0);
        present
            .map(|(name, &amount)| (self.intern(name), amount))
            .collect()
    }

    /// Gives the known resources as a vector, and the others by name. Requests go through this and
    /// add no names, or one user's mistyped resources would use up the catalogue for everyone
    /// (R10).
    pub fn split(&self, amounts: &Amounts) -> (Vector, Amounts) {
        let mut known = Vector::default();
        let mut unknown = Amounts::new();
        for (name, &amount) in amounts.iter().filter(|&(_, &amount)| amount > 0) {
            match self.find(name) {
                Some(resource) => *known.at(resource) = amount,
                None => {
                    unknown.insert(name.clone(), amount);
                }
            }
        }
        (known, unknown)
    }

    pub fn amounts(&self, vector: &Vector) -> Amounts {
        vector
            .iter()
            .map(|(resource, amount)| (self.name(resource), amount))
            .collect()
    }

    pub fn amount_of(&self, vector: &Vector, name: &str) -> u64 {
        self.find(name).map_or(0, |resource| vector.get(resource))
    }
}
