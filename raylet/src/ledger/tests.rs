use super::*;

fn ledger() -> Ledger {
    Ledger::new([(CPU, Quantity::whole(2))].into_iter().collect(), Labels::new())
}

fn set(ledger: &mut Ledger, number: u64, leases: &[(u64, Goal)]) -> Vec<Action> {
    let grant = Grant { resources: [(CPU.into(), 1.5)].into(), ..Grant::default() };
    let wanted = |&(id, goal): &(u64, Goal)| WantedLease {
        id,
        goal: goal.into(),
        grant: Some(grant.clone()),
        launch: Some(Launch::default()),
        ..WantedLease::default()
    };
    let actions = ledger.set_leases(Sequence { epoch: 1, number }, leases.iter().map(wanted).collect(), &mut ());
    ledger.check_invariants();
    actions
}

#[test]
fn a_grant_past_what_is_free_is_refused_whatever_the_gcs_believes() {
    let mut ledger = ledger();
    set(&mut ledger, 1, &[(1, Goal::Reserve), (2, Goal::Reserve)]);
    assert_eq!((ledger.state_of(1), ledger.state_of(2)), (Some(State::Reserved), Some(State::Ended)));
    assert_eq!(set(&mut ledger, 2, &[(2, Goal::Run)]), []);
}

#[test]
fn resources_return_when_the_processes_are_gone_and_a_late_list_starts_nothing() {
    let mut ledger = ledger();
    set(&mut ledger, 1, &[(1, Goal::Reserve)]);
    assert!(matches!(set(&mut ledger, 2, &[(1, Goal::Run)])[..], [Action::Start { lease: 1, .. }]));
    assert_eq!(set(&mut ledger, 3, &[]), [Action::Stop(1)]);
    assert_eq!(ledger.report().available[CPU], 0.5);
    ledger.on_exit(1, 143, "");
    assert_eq!(set(&mut ledger, 1, &[(1, Goal::Reserve)]), []);
    assert_eq!(set(&mut ledger, 2, &[(1, Goal::Run)]), []);
    assert_eq!((ledger.report().available[CPU], ledger.report().leases), (2.0, vec![]));
}

#[test]
fn a_batch_that_is_cut_or_stopped_starts_no_further_task() {
    for is_cut in [true, false] {
        let mut ledger = ledger();
        set(&mut ledger, 1, &[(1, Goal::Reserve)]);
        let tasks = (1..=5).map(|index| TaskInput { index, line: None }).collect();
        let launch = Some(Launch { tasks, ..Launch::default() });
        let run = WantedLease { id: 1, goal: Goal::Run.into(), launch, ..WantedLease::default() };
        ledger.set_leases(Sequence { epoch: 1, number: 2 }, vec![run], &mut ());
        assert_eq!(ledger.on_task_ended(1, Default::default()).map(|next| next.index), Some(2));
        assert_eq!(ledger.report().leases[0].results, []);

        if is_cut {
            assert!(ledger.cut(1) && ledger.report().leases[0].results.len() == 1);
        } else {
            assert_eq!(set(&mut ledger, 3, &[(1, Goal::Stop)]), [Action::Stop(1)]);
        }
        assert_eq!(ledger.on_task_ended(1, Default::default()), None);
        let ended = &ledger.report().leases[0];
        assert_eq!((ended.state(), ended.exit_code), (State::Ended, Some(0)));
        assert!(ended.results.iter().map(|result| result.was_stopped).eq([false, !is_cut]));
    }
}

#[test]
fn leases_that_are_taken_over_count_even_beyond_a_smaller_offer() {
    let mut ledger = ledger();
    for id in [1, 2] {
        ledger.adopt(id, Grant { resources: [(CPU.into(), 1.5)].into(), ..Grant::default() }, None);
    }
    assert_eq!(ledger.report().available.get(CPU), None);
    ledger.on_exit(1, 0, "");
    assert_eq!(ledger.report().available[CPU], 0.5);
    ledger.check_invariants();
}

#[test]
fn beside_an_unidentified_shim_nothing_is_granted_and_no_started_lease_is_taken_for_gone() {
    let mut ledger = ledger();
    ledger.on_unidentified_found();
    assert!(!ledger.wants_no_unidentified() && !ledger.report().fault.is_empty());
    assert_eq!(set(&mut ledger, 1, &[(1, Goal::Run), (2, Goal::Reserve)]), []);
    assert_eq!((ledger.state_of(1), ledger.state_of(2)), (Some(State::Running), Some(State::Ended)));
    assert!(!ledger.wants_no_unidentified());

    set(&mut ledger, 2, &[(1, Goal::Stop)]);
    assert!(ledger.wants_no_unidentified());
    ledger.on_unidentified_resolved();
    set(&mut ledger, 3, &[(1, Goal::Stop), (3, Goal::Reserve)]);
    assert_eq!((ledger.state_of(1), ledger.state_of(3)), (Some(State::Ended), Some(State::Reserved)));
}

#[test]
fn a_shim_that_answers_late_goes_on_only_if_its_lease_is_still_wanted() {
    let mut ledger = ledger();
    ledger.on_unidentified_found();
    set(&mut ledger, 1, &[(1, Goal::Run), (2, Goal::Stop)]);
    let actions = [1, 2, 3].map(|id| ledger.adopt(id, Grant::default(), None));
    assert_eq!(actions, [None, Some(Action::Stop(2)), Some(Action::Stop(3))]);
    ledger.on_unidentified_resolved();
    assert_eq!((ledger.count(State::Running), ledger.report().fault.as_str()), (3, ""));
}
