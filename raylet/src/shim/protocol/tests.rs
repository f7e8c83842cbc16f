use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use muster_proto::v1::ResourceUse;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::*;

/// As the shims of each release send [`greeting`] and [`exit`]. These bytes never change.
const GREETING_OF_0_2: &[u8] = br#"{"Holding":[{"lease":7,"task":2,"run_id":"r","resources":{"CPU":0.5},"gpus":["g"],
    "is_attached":true,"pause_after":{"secs":0,"nanos":100000000}},[{"code":3,"message":"m","was_stopped":true,
    "run_time":{"secs":0,"nanos":4000},"used":{"peak_memory":5,"cpu":{"secs":0,"nanos":6000}}}]]}"#;
const EXIT_OF_0_2: &[u8] = br#"{"Exited":{"code":3,"message":"m","was_stopped":true,"run_time":{"secs":0,"nanos":4000},
    "used":{"peak_memory":5,"cpu":{"secs":0,"nanos":6000}}}}"#;
const GREETING_OF_0_3: &[u8] = b"\x08\x01\x1a\x38\x0a\x25\x09\x07\0\0\0\0\0\0\0\x10\x02\x1a\x01r\
    \x22\x0e\x0a\x03CPU\x11\0\0\0\0\0\0\xe0\x3f\x2a\x01g\x30\x01\x38\x64\
    \x12\x0f\x08\x03\x12\x01m\x18\x01\x20\x04\x2a\x04\x08\x05\x10\x06";
const EXIT_OF_0_3: &[u8] = b"\x08\x01\x32\x0f\x08\x03\x12\x01m\x18\x01\x20\x04\x2a\x04\x08\x05\x10\x06";

fn exit() -> Exit {
    let used = ResourceUse { peak_memory: 5, cpu_us: 6, ..ResourceUse::default() };
    Exit { code: 3, message: "m".into(), was_stopped: true, run_time_us: 4, used, ..Exit::default() }
}

fn greeting() -> News {
    let info = CommandInfo {
        lease: 7,
        task: Some(2),
        run_id: "r".into(),
        resources: [("CPU".into(), 0.5)].into(),
        gpus: vec!["g".into()],
        is_attached: true,
        pause_after_ms: Some(100),
    };
    News::Greeting(Greeting { info, earlier: vec![exit()] }.into())
}

async fn shim_that_sent(frames: &[&[u8]]) -> (Framed<UnixStream, LengthDelimitedCodec>, ToShim) {
    let (shim, raylet) = UnixStream::pair().unwrap();
    let mut shim = Framed::new(shim, LengthDelimitedCodec::new());
    for frame in frames {
        shim.send(Bytes::copy_from_slice(frame)).await.unwrap();
    }
    (shim, ToShim::new(raylet))
}

#[tokio::test]
async fn the_shims_of_every_release_are_read_and_are_answered_in_their_own_words() {
    let of_0_2: [&[u8]; 3] = [br#"{"Vouch":{"nanos":9000000,"secs":0}}"#, br#""Stop""#, br#""Release""#];
    let of_0_3: [&[u8]; 3] = [b"\x18\x09", b"\x12\0", b"\x22\0"];
    for (news, orders) in [([GREETING_OF_0_2, EXIT_OF_0_2], of_0_2), ([GREETING_OF_0_3, EXIT_OF_0_3], of_0_3)] {
        let (mut shim, mut raylet) = shim_that_sent(&news).await;
        assert_eq!(raylet.receive().await, Received::Message(greeting()));
        assert_eq!(raylet.receive().await, Received::Message(News::Exited(exit())));
        for (order, expected) in [Order::Renew(9), Order::Stop(()), Order::Release(())].into_iter().zip(orders) {
            raylet.queue(order);
            raylet.flush().await.unwrap();
            assert_eq!(shim.next().await.unwrap().unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn a_field_of_a_later_release_is_skipped() {
    let (_shim, mut raylet) = shim_that_sent(&[&[GREETING_OF_0_3, b"\x7a\x03new"].concat()]).await;
    assert_eq!(raylet.receive().await, Received::Message(greeting()));
}

#[tokio::test]
async fn what_cannot_be_read_is_not_the_end_of_the_connection() {
    let of_a_later_version = [b"\x08\x02", &EXIT_OF_0_3[2..]].concat();
    let of_an_unknown_kind = b"\x08\x01\x7a\x03new";
    for frame in [&of_a_later_version, &of_an_unknown_kind[..], &EXIT_OF_0_3[..9], &EXIT_OF_0_2[..9], b""] {
        let (shim, mut raylet) = shim_that_sent(&[frame, EXIT_OF_0_3]).await;
        assert!(matches!(raylet.receive().await, Received::Unreadable(_)), "{frame:?}");
        assert_eq!(raylet.receive().await, Received::Message(News::Exited(exit())));
        drop(shim);
        assert_eq!(raylet.receive().await, Received::Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shim_that_frames_otherwise_is_there_until_it_closes() {
    let (mut shim, mut raylet) = shim_that_sent(&[]).await;
    shim.get_mut().write_all(b"no length comes first").await.unwrap();
    assert!(matches!(raylet.receive().await, Received::Unreadable(_)));
    assert!(tokio::time::timeout(std::time::Duration::from_secs(3600), raylet.receive()).await.is_err());
    drop(shim);
    assert_eq!(raylet.receive().await, Received::Closed);
}
