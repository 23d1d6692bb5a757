//! R1 against a slow model in exact fractions, which shares no method with the real one: it tries
//! every level at which some group starts or stops rising, and interpolates between two of them.

use std::collections::BTreeMap;

use num_rational::BigRational;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weir_core::{Amounts, GroupRules, MAX_AMOUNT, Policy, Rules, parent_name, quotas};

#[derive(Clone, Copy, Debug)]
struct Claim {
    weight: u64,
    min: u64,
    demand: u64,
}

fn exact(number: u64) -> BigRational {
    BigRational::from_integer(number.into())
}

fn model(capacity: u64, claims: &[Claim]) -> Vec<BigRational> {
    let floor = |claim: &Claim| claim.min.min(claim.demand);
    if claims
        .iter()
        .map(|claim| exact(floor(claim)))
        .sum::<BigRational>()
        > exact(capacity)
    {
        let by_min: Vec<_> = claims
            .iter()
            .map(|c| Claim {
                weight: c.min,
                min: 0,
                demand: floor(c),
            })
            .collect();
        return model(capacity, &by_min);
    }
    let at = |level: &BigRational| -> Vec<_> {
        claims
            .iter()
            .map(|c| (exact(c.weight) * level).clamp(exact(floor(c)), exact(c.demand)))
            .collect()
    };
    let total = |level: &BigRational| at(level).into_iter().sum::<BigRational>();
    let weighted = claims.iter().filter(|claim| claim.weight > 0);
    let levels =
        weighted.flat_map(|c| [floor(c), c.demand].map(|amount| exact(amount) / exact(c.weight)));
    let (under, over): (Vec<_>, Vec<_>) = levels
        .chain([exact(0)])
        .partition(|level| total(level) <= exact(capacity));
    let low = under.into_iter().max().unwrap();
    let Some(high) = over.into_iter().min() else {
        return at(&low);
    };
    at(&(&low + (&high - &low) * (exact(capacity) - total(&low)) / (total(&high) - total(&low))))
}

#[derive(Clone, Debug)]
struct Group {
    weight: u64,
    min: u64,
    max: Option<u64>,
    demand: u64,
}

fn cpu(amount: u64) -> Amounts {
    [("cpu".into(), amount)].into()
}

fn children<'a>(
    groups: &'a BTreeMap<String, Group>,
    parent: Option<&'a str>,
) -> impl Iterator<Item = &'a String> {
    groups
        .keys()
        .filter(move |name| parent_name(name) == parent)
}

/// A group's min is what it adds to its children's, and its max is what it adds to that, so all are
/// valid.
fn claim(groups: &BTreeMap<String, Group>, name: &str) -> Claim {
    let group = &groups[name];
    let below = children(groups, Some(name)).map(|child| claim(groups, child));
    let add = |a: u64, b: u64| (a + b).min(MAX_AMOUNT);
    let (min, demand) = below.fold((group.min, group.demand), |(min, demand), c| {
        (add(min, c.min), add(demand, c.demand))
    });
    Claim {
        weight: group.weight,
        min,
        demand: demand.min(add(min, group.max.unwrap_or(MAX_AMOUNT))),
    }
}

fn check(capacity: u64, mut groups: BTreeMap<String, Group>) -> Result<(), TestCaseError> {
    while let Some(parent) = groups
        .keys()
        .filter_map(|name| parent_name(name))
        .find(|p| !groups.contains_key(*p))
    {
        groups.insert(
            parent.into(),
            Group {
                weight: 1_000_000,
                min: 0,
                max: None,
                demand: 0,
            },
        );
    }
    let rules = groups.iter().map(|(name, group)| {
        let min = claim(&groups, name).min;
        let max = group
            .max
            .map(|extra| cpu((min + extra).min(MAX_AMOUNT)))
            .unwrap_or_default();
        (
            name.clone(),
            GroupRules {
                weight: group.weight,
                min: cpu(min),
                max,
                ..GroupRules::default()
            },
        )
    });
    let rules = Rules::new(Policy::default(), rules.collect()).unwrap();
    let demands = groups
        .iter()
        .map(|(name, group)| (name.clone(), cpu(group.demand)))
        .collect();
    let got: BTreeMap<_, _> = quotas(&rules, &cpu(capacity), &demands)
        .into_iter()
        .map(|status| (status.name, status.quota.get("cpu").copied().unwrap_or(0)))
        .collect();

    for parent in groups.keys().map(|name| Some(name.as_str())).chain([None]) {
        let mut claims: Vec<_> = children(&groups, parent)
            .map(|name| claim(&groups, name))
            .collect();
        claims.extend(parent.map(|name| Claim {
            weight: 1_000_000,
            min: 0,
            demand: groups[name].demand,
        }));
        let expected = model(parent.map_or(capacity, |name| got[name]), &claims);
        for (name, expected) in children(&groups, parent).zip(&expected) {
            let quota = exact(got[name]);
            prop_assert!(
                quota == expected.floor() || quota == expected.ceil(),
                "{name}: {quota} for {expected}"
            );
        }
        if parent.is_none() {
            let given: BigRational = children(&groups, None).map(|name| exact(got[name])).sum();
            prop_assert_eq!(given, expected.into_iter().sum::<BigRational>());
        }
    }
    Ok(())
}

fn groups(most: u64, heaviest: u64) -> impl Strategy<Value = BTreeMap<String, Group>> {
    let weight = prop_oneof![Just(0), Just(1_000_000), 1..=heaviest];
    let group = (
        weight,
        prop_oneof![2 => Just(0), 1 => 0..=most / 2],
        prop::option::of(0..=most),
        0..=most,
    )
        .prop_map(|(weight, min, max, demand)| Group {
            weight,
            min,
            max,
            demand,
        });
    prop::collection::btree_map("[a-e](/[a-c]){0,2}", group, 1..10)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn small_amounts_agree_with_the_model(capacity in 0..200u64, groups in groups(60, 5_000_000)) {
        check(capacity, groups)?;
    }

    #[test]
    fn the_largest_amounts_agree_with_the_model(capacity in 0..=MAX_AMOUNT, groups in groups(MAX_AMOUNT, MAX_AMOUNT)) {
        check(capacity, groups)?;
    }
}
