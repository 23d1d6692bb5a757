//! Required and preferred nodes.

use weir_core::*;

use crate::rig::*;

#[test]
fn required_nodes_bound_placement_and_demand() {
    let mut rig = Rig::new(&[2, 2, 2], &Rules::default());
    let request = rig.submit(Ask { nodes: vec![2, 1, 2], ..ask("a", 1, Role::Lasting) }, 100);
    assert_eq!(rig.nodes_of(request), [1, 1, 2, 2]);
    assert_eq!(rig.scheduler.groups()[0].demand, cpus(4));
    assert!(matches!(rig.scheduler.why(request), Wait::NoRoom { .. }));
}

#[test]
fn a_request_too_large_for_its_required_node_is_refused() {
    let mut rig = Rig::new(&[8, 2], &Rules::default());
    let refusal = rig.open(Ask { nodes: vec![1], ..ask("a", 4, Role::Lasting) });
    assert_eq!(refusal, Err(Refusal::FitsNoNode { resource: "cpu".into(), asked: 4000, largest: 2000 }));
}

#[test]
fn preferred_nodes_fill_first_and_are_not_waited_for() {
    let mut rig = Rig::new(&[2, 2, 2], &Rules::default());
    let request = rig.submit(Ask { preferred: vec![2, 1], ..ask("a", 1, Role::Lasting) }, 5);
    assert_eq!(rig.nodes_of(request), [2, 2, 1, 1, 0]);
}
