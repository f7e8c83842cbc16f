use std::time::Duration;

use bytes::Bytes;
use muster_common::Time;
use muster_gcs::budget::MIB;
use muster_proto::ray::Command;
use muster_proto::ray::command::CommandMessageOneOf;
use muster_proto::ray::pub_message::InnerMessage;
use prost::Message;

use super::numbering::Numbering;
use super::subscriptions::{FEW, PollOutcome, Subscriptions, Topic};
use super::*;
use crate::ids::SubscriberId;
use crate::wire::publication;

const ACTORS: ChannelType = ChannelType::GcsActorChannel;

fn topic(key: &'static str) -> Topic {
    Topic { channel: ACTORS.into(), key: key.into() }
}

fn message(key: &'static str, bytes: usize) -> PubMessage {
    publication(ACTORS, key.into(), InnerMessage::ActorMessage(vec![0; bytes].into()))
}

fn subscribed(table: &mut Subscriptions, keys: &[&'static str]) -> SubscriberId {
    let id = SubscriberId::random();
    table.introduce(id, id);
    keys.iter().for_each(|key| table.subscribe(id, topic(key)));
    id
}

fn keys_waiting_for(table: &Subscriptions, id: &SubscriberId) -> Vec<Bytes> {
    let batch = table.mailbox(id).unwrap().batch(usize::MAX, usize::MAX);
    batch.into_iter().map(|bytes| PubMessage::decode(bytes).unwrap().key_id).collect()
}

fn is_answered(poll: &mut PollOutcome) -> bool {
    poll.woken.as_mut().is_none_or(|woken| woken.try_recv().is_ok())
}

#[test]
fn a_message_reaches_its_key_and_its_channel_once_and_stays_until_acknowledged() {
    let table = &mut Subscriptions::new("subscriptions", "backlog", Numbering::default());
    let [both, other] = [&["", "a"][..], &["b"]].map(|keys| subscribed(table, keys));
    for key in ["a", "b", "c"] {
        table.post(message(key, 0));
    }
    assert_eq!(keys_waiting_for(table, &both), ["a", "b", "c"]);
    assert_eq!(keys_waiting_for(table, &other), ["b"]);
    table.on_poll(both, Some(2));
    assert_eq!(keys_waiting_for(table, &both), ["c"]);
    assert_eq!(table.backlog().entries, 2);
}

#[test]
fn a_broadcast_waits_for_a_release_unless_a_message_for_a_few_follows_it() {
    let table = &mut Subscriptions::new("subscriptions", "backlog", Numbering::default());
    let crowd = Vec::from_iter((0..FEW).map(|_| subscribed(table, &["all"])));
    let special = subscribed(table, &["all", "one"]);
    let [mut early, mut special_poll] = [crowd[0], special].map(|id| table.on_poll(id, None));

    assert!(table.post(message("all", 0)));
    let mut late = table.on_poll(crowd[1], None);
    assert!(![&mut early, &mut late, &mut special_poll].map(is_answered).contains(&true));

    assert!(!table.post(message("one", 0)));
    assert_eq!([&mut early, &mut special_poll].map(is_answered), [false, true]);
    assert_eq!(keys_waiting_for(table, &special), ["all", "one"]);

    table.release();
    assert_eq!([&mut early, &mut late, &mut table.on_poll(crowd[2], None)].map(is_answered), [true; 3]);
}

#[test]
fn a_stalled_subscriber_keeps_each_entitys_first_and_latest_state_and_a_forgotten_one_has_a_gap_once() {
    let table = &mut Subscriptions::new("subscriptions", "backlog", Numbering::default());
    let stalled = subscribed(table, &[""]);
    table.subscribe(stalled, Topic { channel: ChannelType::RayLogChannel.into(), key: Bytes::new() });
    table.post(message("quiet", 1));
    for version in 0..200 {
        table.post(message("busy", MIB + version));
        table.post(publication(ChannelType::RayLogChannel, "log".into(), InnerMessage::LogBatchMessage(Bytes::new())));
    }
    let batch = table.mailbox(&stalled).unwrap().batch(usize::MAX, usize::MAX);
    let states =
        Vec::from_iter(batch.into_iter().filter_map(|it| match PubMessage::decode(it).unwrap().inner_message {
            Some(InnerMessage::ActorMessage(state)) => Some(state.len()),
            _ => None,
        }));
    assert_eq!((&states[..2], states.last()), (&[1, MIB][..], Some(&(MIB + 199))));
    assert!(table.backlog().bytes < 34 * MIB && table.dropped.logs > 0 && table.dropped.states == 0);
    assert!(!table.on_poll(stalled, Some(0)).has_gap);

    table.forget(stalled);
    assert_eq!([table.backlog().entries, table.backlog().bytes, table.budget.entries, table.budget.bytes], [0; 4]);
    assert_eq!([(); 2].map(|()| table.on_poll(stalled, Some(40)).has_gap), [true, false]);
}

#[test]
fn a_sweep_answers_a_silent_poll_and_gives_up_on_a_subscriber_that_has_none() {
    const TIMEOUT: Duration = Duration::from_secs(300);
    let table = &mut Subscriptions::new("subscriptions", "backlog", Numbering::default());
    let [polling, absent] = [(); 2].map(|()| subscribed(table, &[""]));
    let mut poll = table.on_poll(polling, None);
    assert_eq!(table.sweep(TIMEOUT, Time::now()), []);
    assert_eq!(table.sweep(TIMEOUT, Time::now() + TIMEOUT), [absent]);
    assert_eq!(poll.woken.as_mut().unwrap().try_recv(), Err(tokio::sync::oneshot::error::TryRecvError::Closed));
}

#[test]
fn an_older_release_has_the_channel_and_every_field_after_the_key_one_higher() {
    let older = Numbering::of(crate::Release::OLDEST);
    let message = PubMessage { sequence_id: 5, ..message("k", 1) };
    let written = older.write(&message);
    assert_eq!(written[..], [1 << 3, 3, 2 << 3 | 2, 1, b'k', 7 << 3 | 2, 1, 0, 15 << 3, 5]);
    assert_eq!(older.read(written.clone()).unwrap(), message);
    assert!(older.read(written.slice(..4)).is_err());
}

#[tokio::test]
async fn a_full_table_refuses_subscribing_and_lets_subscribers_leave() {
    let publisher =
        Publisher::start(&[Plane::Control], &Config::default(), Journal::in_memory(), &mut Contents::default());
    let command = |id: SubscriberId, key: &'static str, action| {
        let command = Command { channel_type: ACTORS.into(), key_id: key.into(), command_message_one_of: Some(action) };
        let (subscriber_id, sender_id) = (id.bytes(), id.bytes());
        publisher.command(GcsSubscriberCommandBatchRequest { subscriber_id, sender_id, commands: vec![command] })
    };
    let subscribe = || CommandMessageOneOf::SubscribeMessage(Default::default());
    let unsubscribe = || CommandMessageOneOf::UnsubscribeMessage(Default::default());
    let [id, stranger] = [(); 2].map(|()| SubscriberId::random());
    command(id, "a", subscribe()).unwrap();
    publisher.subscriptions.lock().budget.max_entries = 2;

    assert!(matches!(command(id, "b", subscribe()), Err(Error::Retryable(_))));
    command(stranger, "a", unsubscribe()).unwrap();
    assert_eq!(publisher.budgets()[0].entries, 2);
    command(id, "a", unsubscribe()).unwrap();
    command(id, "b", subscribe()).unwrap();
}
