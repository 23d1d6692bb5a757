//! Partitions and features, which are node labels.

use std::collections::BTreeSet;

use weir_protocol::{Labels, Node};

/// It has every node, unless some say that they are in it.
pub const DEFAULT_PARTITION: &str = "main";
pub const PARTITION_LABEL: &str = "partition";
/// The value of a label whose key says it all.
pub const YES: &str = "yes";
const MAX_DEPTH: usize = 16;

/// A label is `partition=gpu`, or for a node that is in several, `partition.gpu=yes`.
fn partition_in<'a>((key, value): (&'a String, &'a String)) -> Option<&'a str> {
    key.strip_prefix(PARTITION_LABEL).and_then(|rest| {
        if rest.is_empty() {
            Some(value.as_str())
        } else {
            rest.strip_prefix('.')
        }
    })
}

fn feature_in<'a>(label: (&'a String, &'a String)) -> Option<&'a str> {
    partition_in(label)
        .is_none()
        .then_some(if label.1 == YES { label.0 } else { label.1 })
}

pub fn features(node: &Node) -> Vec<&str> {
    node.labels.iter().filter_map(feature_in).collect()
}

/// Each with its nodes, the default first.
pub fn partitions(nodes: &[Node]) -> Vec<(&str, Vec<&Node>)> {
    let named: BTreeSet<_> = nodes
        .iter()
        .flat_map(|node| node.labels.iter().filter_map(partition_in))
        .collect();
    let members = |name| {
        nodes
            .iter()
            .filter(|node| !named.contains(name) || Test::Partition(name).holds(node))
            .collect()
    };
    let others = named
        .iter()
        .copied()
        .filter(|&name| name != DEFAULT_PARTITION);
    [DEFAULT_PARTITION]
        .into_iter()
        .chain(others)
        .map(|name| (name, members(name)))
        .collect()
}

/// What a node must be.
#[derive(Debug)]
pub enum Test<'a> {
    Partition(&'a str),
    Feature(&'a str),
    All(Vec<Self>),
    Any(Vec<Self>),
}

impl<'a> Test<'a> {
    /// Features with `&`, `|` and parentheses.
    pub fn constraint(text: &'a str) -> Option<Self> {
        Self::nested(text, MAX_DEPTH)
    }

    fn nested(text: &'a str, depth: usize) -> Option<Self> {
        let (text, depth) = (text.trim(), depth.checked_sub(1)?);
        for (signs, join) in [("|", Self::Any as fn(_) -> _), ("&,", Self::All)] {
            let mut open = 0;
            let is_between = |c: char| {
                open += i32::from("([".contains(c)) - i32::from(")]".contains(c));
                open == 0 && signs.contains(c)
            };
            if let parts @ [_, _, ..] = &text.split(is_between).collect::<Vec<_>>()[..] {
                return parts
                    .iter()
                    .map(|part| Self::nested(part, depth))
                    .collect::<Option<_>>()
                    .map(join);
            }
        }
        match text
            .strip_prefix('(')
            .and_then(|text| text.strip_suffix(')'))
        {
            Some(inner) => Self::nested(inner, depth),
            None => (!text.is_empty() && !text.contains(['(', ')', '[', ']', '*']))
                .then_some(Self::Feature(text)),
        }
    }

    fn is_met_by(&self, label: (&String, &String)) -> bool {
        match *self {
            Self::Partition(name) => partition_in(label) == Some(name),
            Self::Feature(name) => {
                feature_in(label).is_some_and(|own| own.eq_ignore_ascii_case(name))
                    || name.split_once('=') == Some((label.0, label.1))
            }
            Self::All(_) | Self::Any(_) => false,
        }
    }

    pub fn holds(&self, node: &Node) -> bool {
        match self {
            Self::All(tests) => tests.iter().all(|test| test.holds(node)),
            Self::Any(tests) => tests.iter().any(|test| test.holds(node)),
            _ => node.labels.iter().any(|label| self.is_met_by(label)),
        }
    }

    /// The labels that say the same on these nodes, if any do. They also hold for nodes that join later.
    pub fn as_labels(&self, nodes: &[Node]) -> Option<Labels> {
        match self {
            Self::All(tests) => tests.iter().try_fold(Labels::new(), |mut all, test| {
                test.as_labels(nodes)?
                    .into_iter()
                    .all(|(key, value)| {
                        all.insert(key, value.clone())
                            .is_none_or(|other| other == value)
                    })
                    .then_some(all)
            }),
            Self::Any(tests) => tests.first().filter(|_| tests.len() == 1)?.as_labels(nodes),
            _ => {
                let met: BTreeSet<_> = nodes
                    .iter()
                    .flat_map(|node| &node.labels)
                    .filter(|&label| self.is_met_by(label))
                    .collect();
                (met.len() == 1).then(|| {
                    met.into_iter()
                        .map(|(key, value)| (key.clone(), value.clone()))
                        .collect()
                })
            }
        }
    }
}
