//! Changing where an open request may run. It keeps its grants, and its place in the queue.

use crate::nodes::NodeKind;
use crate::queue::ClassId;
use crate::room::Memo;
use crate::shapes::{Shape, Site};
use crate::vector::Vector;
use crate::{GrantId, NodeId, RequestId, Scheduler};

impl Scheduler {
    /// Keeps a request's next grants off these nodes, and lets it use any that it avoided before.
    pub(crate) fn avoid(&mut self, request: RequestId, nodes: &[NodeId]) {
        let resources = self.shape_of(request).resources.clone();
        let site = self.site_without(request, nodes);
        self.move_request(request, resources, site);
    }

    /// Whether the nodes that are up, less these, could hold one start of the request if they were empty.
    pub fn could_run_without(&self, request: RequestId, nodes: &[NodeId]) -> bool {
        let terms = self.classes[self.requests[&request].class].terms;
        let site = self.site_without(request, nodes);
        let slots = self.nodes.slots(
            &self.shape_of(request).resources,
            &site,
            terms.most_on_a_node.into(),
        );
        slots >= terms.size.into()
    }

    /// The same for all the nodes that are known, up or not.
    pub fn could_ever_run_without(&self, request: RequestId, nodes: &[NodeId]) -> bool {
        let terms = self.classes[self.requests[&request].class].terms;
        let site = self.site_without(request, nodes);
        let resources = &self.shape_of(request).resources;
        let slots_in = |(kind, known, _): (&NodeKind, u64, u64)| {
            resources
                .count_in(&kind.capacity)
                .min(terms.most_on_a_node.into())
                * known
        };
        self.nodes.kinds_at(&site).map(slots_in).sum::<u64>() >= terms.size.into()
    }

    /// Whether a node other than these has open room for one of the request's grants now.
    pub fn has_room_without(&mut self, request: RequestId, nodes: &[NodeId]) -> bool {
        self.settle();
        let site = self.site_without(request, nodes);
        let wanted = (&self.shape_of(request).resources, &site);
        self.nodes
            .find(&self.nodes.index, wanted, &mut Memo::default(), |_| true)
            .is_some()
    }

    /// A node or the rules have named a new resource, which parked requests may have been waiting for.
    pub(crate) fn resolve_undeclared(&mut self) {
        let names_a_known_resource = |shape: &Shape| {
            shape
                .site
                .undeclared
                .keys()
                .any(|name| self.catalog.find(name).is_some())
        };
        if !self
            .shapes
            .iter()
            .any(|(_, shape)| names_a_known_resource(shape))
        {
            return;
        }
        let mut waiting: Vec<RequestId> = self.requests.keys().copied().collect();
        waiting.retain(|&request| names_a_known_resource(self.shape_of(request)));
        // The order of a hash map must not decide the ids of the new classes.
        waiting.sort_unstable();
        for request in waiting {
            let (resources, undeclared) = self.catalog.split(&self.resources(request));
            let site = Site {
                undeclared,
                ..self.shape_of(request).site.clone()
            };
            self.move_request(request, resources, site);
        }
    }

    pub(crate) fn shape_of(&self, request: RequestId) -> &Shape {
        &self.shapes[self.classes[self.requests[&request].class].shape]
    }

    fn site_without(&self, request: RequestId, nodes: &[NodeId]) -> Site {
        Site {
            avoided: nodes.iter().copied().collect(),
            ..self.shape_of(request).site.clone()
        }
    }

    /// Moves a request, with its grants, to the class of another shape.
    fn move_request(&mut self, id: RequestId, resources: Vector, site: Site) {
        if self.shape_of(id).key() == (&resources, &site) {
            return;
        }
        self.withdraw_claims(id, 0);
        let mut want = 0;
        self.update_request(id, |request| want = std::mem::take(&mut request.want));

        self.cancel_reservation_of(id);
        let old = self.requests[&id].class;
        let new = self.acquire_class(
            self.classes[old].user,
            resources,
            site,
            self.classes[old].terms,
        );
        for grant in self.grants_of(id) {
            self.move_grant_to_class(grant, old, new);
        }
        self.requests
            .get_mut(&id)
            .expect("the request is open")
            .class = new;
        self.release_class(old);
        self.update_request(id, |request| request.want = want);
    }

    /// This reads every grant, but only for an array that is running. Those seldom move.
    fn grants_of(&self, request: RequestId) -> Vec<GrantId> {
        if self.requests[&request].granted == 0 {
            return Vec::new();
        }
        let own = self
            .grants
            .iter()
            .filter(|(_, grant)| grant.request == request);
        own.map(|(&id, _)| id).collect()
    }

    fn move_grant_to_class(&mut self, grant: GrantId, old: ClassId, new: ClassId) {
        self.charge(old, -1);
        self.amend(grant, |grant| grant.class = new);
        self.charge(new, 1);
        // A resource that has only now been declared may be one that this node lacks.
        let node = self.grants[&grant].node;
        if !self.nodes.list[node as usize]
            .used
            .fits_in(&self.nodes.kind(node).capacity)
        {
            self.nodes.list[node as usize].shrunk = true;
        }
    }
}
