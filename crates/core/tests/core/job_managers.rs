//! Job managers that run as tasks never fill the cluster so that their own tasks cannot start.

use std::collections::BTreeMap;

use fastrand::Rng;
use weir_core::*;

use crate::rig::*;

#[derive(Debug, Default, PartialEq)]
struct Outcome {
    finished: usize,
    refused: usize,
    most_managers: usize,
    seconds: u64,
}

/// Each job is a manager of one CPU that, a moment after it starts, asks for two 30 s tasks of the
/// given size.
fn play(mut rig: Rig, role: Role, sizes: &[u64]) -> Outcome {
    let mut queued: BTreeMap<_, _> = sizes
        .iter()
        .map(|&size| (rig.open(ask("a", 1, role)).unwrap(), size))
        .collect();
    queued
        .keys()
        .copied()
        .collect::<Vec<_>>()
        .into_iter()
        .for_each(|job| rig.want(job, 1));
    let (mut running, mut ends, mut outcome) =
        (BTreeMap::new(), BTreeMap::new(), Outcome::default());
    while !queued.is_empty() || !running.is_empty() {
        rig.tick();
        assert!(rig.now < 10_000 * SECOND, "deadlock, with {outcome:?}");
        let started: Vec<_> = queued
            .extract_if(.., |&job, _| rig.allocated([job]) == [1])
            .collect();
        outcome.most_managers = outcome.most_managers.max(running.len() + started.len());
        for (job, size) in started {
            let from = rig.grants_of(job)[0];
            let request = rig.open(ask("a", size, Role::Lasting)).unwrap();
            if rig
                .step(Input::Manage {
                    request,
                    from,
                    force: false,
                })
                .is_ok()
            {
                rig.want(request, 2);
                running.insert(request, from);
            } else {
                rig.step(Input::Close(request)).unwrap();
                rig.give_back(from);
                outcome.refused += 1;
            }
        }
        for (request, manager) in running.clone() {
            for grant in rig.grants_of(request) {
                if *ends.entry(grant).or_insert(rig.now + 30 * SECOND) <= rig.now {
                    rig.give_back(grant);
                }
            }
            if rig.wants[&request] == 0 && rig.allocated([request]) == [0] {
                rig.step(Input::Close(request)).unwrap();
                rig.give_back(manager);
                running.remove(&request);
                outcome.finished += 1;
            }
        }
    }
    Outcome {
        seconds: rig.now / SECOND,
        ..outcome
    }
}

fn one_node() -> Rig {
    Rig::new(&[4], &Rules::default())
}

#[test]
fn hard_case_15_managers_leave_room_for_their_workers() {
    let outcome = play(one_node(), Role::Manager, &[1; 6]);
    assert!(
        outcome.finished == 6 && outcome.most_managers == 2 && outcome.seconds < 190,
        "{outcome:?}"
    );
}

#[test]
fn managers_of_large_workers_go_one_at_a_time() {
    let outcome = play(one_node(), Role::Manager, &[3; 6]);
    assert!(
        outcome.finished == 6 && outcome.most_managers == 1,
        "{outcome:?}"
    );
}

#[test]
fn managers_leave_room_under_a_max_a_task_limit_and_a_guarantee() {
    let usual = GroupRules::default;
    for bound in [
        (
            "a",
            GroupRules {
                max: cpus(4),
                ..usual()
            },
        ),
        (
            "a",
            GroupRules {
                max_running: Some(4),
                ..usual()
            },
        ),
        (
            "b",
            GroupRules {
                min: cpus(60),
                ..usual()
            },
        ),
    ] {
        let outcome = play(Rig::new(&[64], &rules(&[bound])), Role::Manager, &[1; 6]);
        assert!(
            outcome.finished == 6 && outcome.most_managers == 2,
            "{outcome:?}"
        );
    }
}

#[test]
fn of_tasks_that_turn_out_to_be_managers_only_the_one_that_would_deadlock_is_refused() {
    let outcome = play(one_node(), Role::Task, &[1; 4]);
    assert_eq!((outcome.finished, outcome.refused), (3, 1));
    let outcome = play(one_node(), Role::Task, &[4]);
    assert_eq!((outcome.finished, outcome.refused), (0, 1));
}

#[test]
fn room_held_for_a_large_job_does_not_keep_out_the_workers_that_it_waits_for() {
    for role in [Role::Manager, Role::Task] {
        let mut rig = one_node();
        let manager = rig.submit(ask("a", 1, role), 1);
        rig.submit(ask("b", 4, Role::Task), 1);
        rig.submit(ask("c", 1, Role::Task), 1);
        let request = rig.open(ask("a", 1, Role::Lasting)).unwrap();
        rig.step(Input::Manage {
            request,
            from: rig.grants_of(manager)[0],
            force: false,
        })
        .unwrap();
        rig.want(request, 2);
        rig.tick();
        assert_eq!(rig.allocated([request]), [2]);
    }
}

#[test]
fn no_mix_of_managers_and_workers_deadlocks() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let nodes: Vec<_> = (0..rng.usize(1..4)).map(|_| rng.u64(4..7)).collect();
        let sizes: Vec<_> = (0..8).map(|_| rng.u64(1..5)).collect();
        let role = rng.choice([Role::Manager, Role::Task]).unwrap();
        let outcome = play(Rig::new(&nodes, &Rules::default()), role, &sizes);
        assert!(
            outcome.finished > 0 && outcome.finished + outcome.refused == 8,
            "seed {seed}: {outcome:?}"
        );
    }
}
