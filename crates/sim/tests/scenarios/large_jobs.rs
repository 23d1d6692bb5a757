//! R5: large jobs start, at a bounded price. Times are the defaults unless a test sets them.

use weir_core::Wait;

use crate::play::{Play, play};
use crate::rules::not_preemptible;

const HOUR: f64 = 3600.0;
const DAY: u64 = 86_400;

/// The spans of over three hours in which no task of a job started, in hours.
fn pauses(run: &Play, job: &str) -> Vec<f64> {
    let starts = run.starts(job);
    let gaps = starts
        .windows(2)
        .map(|pair| ((pair[1] - pair[0]) / HOUR).round());
    gaps.filter(|&hours| hours > 3.0).collect()
}

#[test]
fn the_worked_example_of_the_manual() {
    let mut run = not_preemptible(
        "nodes = [{ count = 2, resources.gpu = 8 }]
         jobs = [
            { group = 'speech', repeat = 200, every = '1h', runs = '15h', resources.gpu = 1 },
            { group = 'vision', at = '20h', runs = '2d', resources.gpu = 8 },
            { group = 'robots', name = 'brief', at = '50h', runs = '1h', time_limit = '1h', resources.gpu = 1 },
         ]",
    );
    assert!(matches!(
        run.until(43 * 3600).why("vision").wait,
        Wait::NoRoom { .. }
    ));
    assert_eq!(
        run.until(44 * 3600).why("vision").wait,
        Wait::Reserved { start: None }
    );
    assert_eq!(run.end().starts("vision"), [58.0 * HOUR]);
}

#[test]
fn gangs_that_cannot_start_idle_the_cluster_once() {
    // The notebook has no limit, or one that is far off.
    for terms in ["", "time_limit = '50d'"] {
        let mut run = not_preemptible(&format!(
            "nodes = [{{ count = 4, resources.gpu = 8 }}]
             jobs = [
                {{ group = 'a', runs = '50d', resources.gpu = 1, {terms} }},
                {{ group = 'b', at = '2h', tasks = 4, gang = true, runs = '1h', resources.gpu = 8 }},
                {{ group = 'c', at = '5d', tasks = 4, gang = true, runs = '1h', resources.gpu = 8 }},
                {{ group = 'small', at = 30, tasks = 30000, runs = '2h', resources.gpu = 1 }},
             ]"
        ));
        let pauses = pauses(run.until(45 * DAY), "small");
        assert!(
            pauses.len() == 1 && pauses.iter().all(|&hours| hours <= 26.0),
            "{terms}: {pauses:?}"
        );
        assert!(
            run.until(51 * DAY).finishes("b").len() == 4 && run.finishes("c").len() == 4,
            "{terms}"
        );
    }
}

#[test]
fn a_large_job_outwaits_tasks_that_run_for_longer_than_its_first_reservation_lasts() {
    for terms in ["", "time_limit = '7d'"] {
        let mut run = not_preemptible(&format!(
            "nodes = [{{ count = 2, resources.gpu = 4 }}]
             jobs = [
                {{ group = 'a', repeat = 200, every = '21h', runs = '7d', resources.gpu = 1, {terms} }},
                {{ group = 'b', at = '10d', tasks = 2, gang = true, runs = '1h', resources.gpu = 4 }},
             ]"
        ));
        assert_eq!(run.until(60 * DAY).finishes("b").len(), 2, "{terms}");
    }
}

#[test]
fn reservations_cover_one_node_in_eight_however_many_jobs_wait() {
    for (nodes, reserved) in [(4, 1), (24, 3)] {
        let large = (0..12).map(|n| format!("{{ group = 'g{n}', at = '3h', resources.gpu = 8 }},"));
        let mut run = not_preemptible(&format!(
            "nodes = [{{ count = {nodes}, resources.gpu = 8 }}]
             jobs = [
                {{ group = 'long', repeat = {nodes}, every = 2, runs = '30d', resources.gpu = 1 }},
                {{ group = 'fill', repeat = {nodes}, every = 2, at = 1, runs = '2h', resources.gpu = 7 }},
                {{ group = 'small', at = 100, tasks = 9000, runs = '5h', resources.gpu = 1 }}, {}
             ]",
            large.collect::<String>()
        ));
        assert_eq!(
            run.until(2 * DAY).allocated("gpu", ["small"]),
            [f64::from(7 * (nodes - reserved))]
        );
    }
}

#[test]
fn a_group_reserves_for_a_second_job_only_within_its_quota() {
    let large = (0..3).map(|n| {
        format!(
            "{{ group = 'big', at = '3h', resources = {{ gpu = 8, cpu = {} }} }},",
            n + 1
        )
    });
    let small = (0..30).map(|n| {
        format!("{{ group = 'small/{n}', at = 100, tasks = 300, runs = '5h', resources.gpu = 1 }},")
    });
    let mut run = not_preemptible(&format!(
        "groups.small.weight = 20
         nodes = [{{ count = 24, resources = {{ gpu = 8, cpu = 8 }} }}]
         jobs = [
            {{ group = 'long', repeat = 24, every = 2, runs = '30d', resources.gpu = 1 }},
            {{ group = 'fill', repeat = 24, every = 2, at = 1, runs = '2h', resources.gpu = 7 }}, {} {}
         ]",
        large.collect::<String>(),
        small.collect::<String>()
    ));
    assert_eq!(run.until(2 * DAY).allocated("gpu", ["small"]), [7.0 * 23.0]);
}

#[test]
fn among_short_tasks_with_no_limits_a_large_job_need_not_be_overdue() {
    for large in [
        "resources.cpu = 4",
        "resources.cpu = 1, tasks = 16, gang = true",
    ] {
        let mut run = not_preemptible(&format!(
            "nodes = [{{ count = 2, resources.cpu = 8 }}]
             jobs = [
                {{ group = 'a', repeat = 4000, every = 2, runs = 61, resources.cpu = 1 }},
                {{ group = 'b', at = 1000, runs = 10, {large} }},
             ]"
        ));
        assert!(!run.until(1070).starts("b").is_empty(), "{large}");
    }
}

#[test]
fn old_backlogs_of_large_jobs_leave_others_their_share() {
    // The backlogs belong to other groups, or to other users of the same group.
    for who in ["group = '#'", "group = 'lab', user = '#'"] {
        let [a, b, small] =
            ["a", "b", "small"].map(|name| format!("{}, name = '{name}'", who.replace('#', name)));
        let mut run = not_preemptible(&format!(
            "policy.turn_after = '1h'
             nodes = [{{ resources.gpu = 8 }}]
             jobs = [
                {{ {a}, tasks = 900, runs = '5h', resources.gpu = 4 }},
                {{ {b}, tasks = 900, runs = '7h', resources.gpu = 4 }},
                {{ {small}, at = '2d', tasks = 90000, runs = '20m', resources.gpu = 1 }},
             ]"
        ));
        let share = run.until(22 * DAY).starts("small").len() as f64 / (8.0 * 3.0 * 24.0 * 20.0);
        assert!((0.25..0.5).contains(&share), "{who}: {share}");
    }
}

#[test]
fn age_does_not_outrank_a_users_own_priority() {
    let mut run = not_preemptible(
        "policy.turn_after = '1h'
         nodes = [{ resources.gpu = 4 }]
         jobs = [
            { group = 'a', tasks = 900, runs = '2h', resources.gpu = 3 },
            { group = 'a', name = 'passes', at = 10, runs = 10, resources.gpu = 1 },
            { group = 'a', name = 'urgent', at = '9h', priority = 1, resources.gpu = 2 },
         ]",
    );
    assert_eq!(run.until(DAY).starts("urgent"), [10.0 * HOUR]);
}

#[test]
fn neither_a_turn_nor_a_reservation_keeps_a_guarantee_from_its_owner() {
    // The owner comes while the room is reserved, or once the wide job has it.
    for at in [3000, 12 * 3600] {
        let mut run = play(&format!(
            "groups.owner.min.gpu = 4
             nodes = [{{ resources.gpu = 8 }}]
             jobs = [
                {{ group = 'c', preemptible = false, repeat = 60, every = '20m', runs = '50m', time_limit = '1h', resources.gpu = 1 }},
                {{ group = 'wide', at = 1300, runs = '10d', resources.gpu = 8 }},
                {{ group = 'owner', preemptible = false, at = {at}, runs = '1h', resources.gpu = 4 }},
             ]"
        ));
        assert!(matches!(
            run.until(2900).why("wide").wait,
            Wait::Reserved { .. }
        ));
        assert_eq!(run.until(DAY).starts("owner"), [f64::from(at)]);
    }
}

#[test]
fn a_wide_gang_is_not_starved_by_the_reservations_of_narrow_jobs() {
    let narrow = (0..6).map(|n| {
        format!(
            "{{ group = 'g{n}', at = '{n}h', repeat = 200, every = '7h', runs = '3h', resources.gpu = 8 }},"
        )
    });
    let mut run = not_preemptible(&format!(
        "policy.turn_after = '6h'
         nodes = [{{ count = 16, resources.gpu = 8 }}]
         jobs = [
            {{ group = 'small', repeat = 20000, every = 200, runs = '9h', resources.gpu = 1 }},
            {{ group = 'wide', at = '3d', tasks = 6, gang = true, runs = '1h', resources.gpu = 8 }}, {}
         ]",
        narrow.collect::<String>()
    ));
    assert_eq!(run.until(8 * DAY).finishes("wide").len(), 6);
}

#[test]
fn the_first_job_that_would_pass_an_overdue_one_does_not() {
    let mut run = not_preemptible(
        "nodes = [{ resources.gpu = 8 }]
         jobs = [
            { group = 'a', runs = '30h', time_limit = '30h', resources.gpu = 4 },
            { group = 'b', at = '1h', runs = '4h', time_limit = '4h', resources.gpu = 8 },
            { group = 'c', at = '20h', runs = '400h', time_limit = '400h', resources.gpu = 2 },
         ]",
    );
    assert_eq!(run.end().starts("b"), [30.0 * HOUR]);
}

#[test]
fn where_jobs_run_for_days_a_large_one_waits_for_turn_after_and_one_drain() {
    for (tasks, turn_after) in [(1, 12), (1, 24), (1, 72), (2, 24), (4, 24)] {
        let mut run = not_preemptible(&format!(
            "policy.turn_after = '{turn_after}h'
             nodes = [{{ count = 4, resources.gpu = 8 }}]
             jobs = [
                {{ group = 'a', repeat = 300, every = '4h', runs = '120h', resources.gpu = 1 }},
                {{ group = 'b', at = '200h', tasks = {tasks}, gang = true, resources.gpu = 8 }},
             ]"
        ));
        let wait = run.end().starts("b")[0] / HOUR - 200.0;
        assert!(
            wait <= f64::from(turn_after + 120),
            "{tasks} tasks and {turn_after} hours: {wait}"
        );
    }
}
