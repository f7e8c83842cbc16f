//! What must hold between the GCS's records and the raylets.

use super::*;

impl World {
    /// After every step.
    pub fn check(&mut self) {
        let state = &self.latest();
        self.gcs.driver.check_invariants();
        self.reader.check(&self.gcs);
        for (worker, attempt) in self
            .raylets
            .values()
            .flat_map(|raylet| &raylet.workers)
            .filter_map(|(id, worker)| Some((*id, worker.actor?)))
        {
            assert_eq!(
                *self.constructed.entry(attempt).or_insert(worker),
                worker,
                "actor {} was constructed twice",
                attempt.0
            );
        }
        let ready = state.groups.live().filter(|(_, group)| group.record.state() == PlacementGroupState::Created);
        for bundle in ready.flat_map(|(_, group)| &group.record.bundles) {
            let raylet = self.raylets.get(&NodeId::parse(&bundle.node_id).unwrap());
            assert!(
                raylet.is_none_or(|raylet| raylet.bundles.get(&raylet::key(bundle)).is_some_and(|held| held.1)),
                "a ready group lacks a bundle"
            );
        }
    }

    /// At rest, the raylets hold exactly what the GCS's records say.
    pub fn check_accounts(&mut self) {
        let state = &self.latest();
        let alive = state.actors.registered().filter(|(_, actor)| actor.record.state() == ActorState::Alive);
        let recorded = BTreeSet::from_iter(
            alive.map(|(_, actor)| WorkerId::parse(&actor.record.address.as_ref().unwrap().worker_id).unwrap()),
        );
        assert_eq!(
            recorded,
            self.raylets.values().flat_map(|raylet| raylet.workers.keys().copied()).collect(),
            "a worker leaked, or is missing"
        );

        let bundles = state.groups.live().flat_map(|(_, group)| &group.record.bundles);
        let recorded = BTreeSet::from_iter(
            bundles.filter_map(|bundle| Some((NodeId::parse(&bundle.node_id).ok()?, raylet::key(bundle)))),
        );
        let held = self.raylets.iter().flat_map(|(node, raylet)| raylet.bundles.keys().map(|key| (*node, *key)));
        assert_eq!(
            (recorded, self.gcs.machine().observations().corrections()),
            (held.collect(), 0),
            "a bundle leaked, or is missing"
        );

        let open = BTreeSet::from_iter(
            self.calls
                .iter()
                .filter_map(|call| if let Rpc::Lease(_, lease, _) = &call.rpc { Some(lease.bytes()) } else { None }),
        );
        assert_eq!(
            open,
            self.raylets.values().flat_map(|raylet| raylet.queued.keys().map(|lease| lease.bytes())).collect(),
            "a queued lease leaked"
        );
        assert_eq!(open, self.gcs.disk.clone().take("MUSTER_RAY_LEASE").into_keys().collect(), "a stored lease leaked");
    }

    /// At rest, no group of one bundle waits while a node has that much free. The queue has missed no news.
    pub fn check_nothing_fits(&self) {
        let open = self.raylets.iter().filter(|(node, _)| !self.gcs.nodes().is_draining(node));
        let most_free = open.map(|(_, raylet)| raylet.free()).max().unwrap_or(0);
        for (id, group) in self.latest().groups.incomplete() {
            if let [bundle] = &group.record.bundles[..] {
                assert!(bundle.unit_resources["CPU"] > most_free as f64, "group {id} waits, and fits");
            }
        }
    }
}
