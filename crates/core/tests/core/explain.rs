//! Explanations of waits (R7).

use weir_core::*;

use crate::rig::*;

#[test]
fn the_time_to_reclaim_is_never_in_the_past() {
    let mut rig = Rig::new(&[4], &Rules::default());
    rig.submit(ask("a", 1, Role::Task), 4);
    let reclaim_at = rig.now + Policy::default().reclaim_after;
    let waiting = rig.submit(ask("b", 1, Role::Task), 1);

    // No input arrives meanwhile, as on a quiet cluster.
    rig.scheduler.advance_clock(reclaim_at - 1);
    let reclaim = rig.scheduler.explain(waiting).reclaim;
    assert_eq!(reclaim, Reclaim::NotBefore(reclaim_at));

    rig.scheduler.advance_clock(reclaim_at);
    assert_eq!(rig.scheduler.explain(waiting).reclaim, Reclaim::NoVictims);
}
