//! [`PollChannel`], against this crate's server, h2's own, and frames that are written out by hand.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use http::HeaderMap;

use super::*;

const DEADLINE: Duration = Duration::from_secs(20);
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const PING: u8 = 6;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

async fn poll(channel: &PollChannel, key: &[u8]) -> Result<Bytes, Status> {
    let request = GetRequest { key: key.to_vec().into(), ..GetRequest::default() };
    Ok(channel.call_within(DEADLINE, kv::GET, &request).await?.value)
}

fn plain(address: SocketAddr, reply_limit: usize) -> PollChannel {
    Dialer { plaintext: Plaintext::Anywhere, reply_limit, ..Dialer::default() }.poll_channel(address.into())
}

/// Answers any call with a value of `reply_bytes`, but never one whose key is `stall`. It pings all the time, and grants
/// little. Returns how many connections it has had.
async fn stingy(reply_bytes: usize, calls_a_connection: usize) -> (SocketAddr, Arc<AtomicUsize>) {
    let answer = move |request: http::Request<h2::RecvStream>, mut respond: h2::server::SendResponse<Bytes>| async move {
        let mut request = request.into_body();
        let asked = request.data().await?.ok()?;
        request.flow_control().release_capacity(asked.len()).ok()?;
        if asked.ends_with(b"stall") {
            return std::future::pending().await;
        }
        let head = http::Response::builder().header("x-same-each-time", "so that HPACK would index it");
        let mut body = respond.send_response(head.body(()).unwrap(), false).ok()?;
        body.send_data(frame(&GetReply { value: vec![7; reply_bytes].into() }), false).ok()?;
        body.send_trailers(HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())])).ok()
    };
    let serve = move |socket| async move {
        let handshake = h2::server::Builder::new().initial_window_size(200).max_concurrent_streams(1).handshake(socket);
        let mut connection: h2::server::Connection<TcpStream, Bytes> = handshake.await.unwrap();
        let mut pings = connection.ping_pong().unwrap();
        tokio::spawn(async move { while pings.ping(h2::Ping::opaque()).await.is_ok() {} });
        let mut calls = 0;
        while let Some(Ok((request, respond))) = connection.accept().await {
            tokio::spawn(answer(request, respond));
            calls += 1;
            if calls == calls_a_connection {
                connection.abrupt_shutdown(h2::Reason::NO_ERROR);
            }
        }
    };
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, connections) = (listener.local_addr().unwrap(), Arc::new(AtomicUsize::new(0)));
    let counted = connections.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            counted.fetch_add(1, Relaxed);
            tune(&socket).unwrap();
            tokio::spawn(serve(socket));
        }
    });
    (address, connections)
}

fn wire_frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn wire_reply(stream: u32) -> Vec<u8> {
    const STATUS_200: u8 = 0x88;
    [
        wire_frame(HEADERS, END_HEADERS, stream, &[STATUS_200]),
        wire_frame(DATA, 0, stream, &frame(&GetReply { value: KEY.into() })),
        wire_frame(HEADERS, END_HEADERS | END_STREAM, stream, b"\0\x0bgrpc-status\x010"),
    ]
    .concat()
}

async fn read_until(socket: &mut TcpStream, expected: &[u8]) {
    let mut heard = Vec::new();
    while !heard.windows(expected.len()).any(|bytes| bytes == expected) {
        assert!(socket.read_buf(&mut heard).await.unwrap() > 0);
    }
}

#[tokio::test]
async fn it_fails_in_the_ways_that_a_channel_does() {
    let token = Token::random();
    let (address, server) = echo(&token).await;
    for plaintext in [Plaintext::OnLoopback, Plaintext::Anywhere] {
        let channel = Dialer { plaintext, ..dialer(&token) }.poll_channel(address.into());
        assert!(is_explained(&poll(&channel, b"").await.unwrap_err()));
        assert_eq!(poll(&channel, &[0; 101]).await.unwrap_err().code(), Code::OutOfRange);
        assert_eq!(poll(&channel, KEY).await.unwrap(), KEY);
        let wrong = Dialer { plaintext, ..dialer(&Token::random()) }.poll_channel(address.into());
        assert_eq!(poll(&wrong, KEY).await.unwrap_err().code(), Code::Unauthenticated);
    }
    let channel = dialer(&token).poll_channel(address.into());
    poll(&channel, KEY).await.unwrap();
    server.close(Duration::ZERO).await;
    tokio::task::yield_now().await;
    assert!(was_refused(&poll(&channel, KEY).await.unwrap_err()));
}

#[tokio::test]
async fn one_connection_carries_more_than_its_first_windows_in_both_directions() {
    for (reply_bytes, calls) in [(100, 2000), (3 << 20, 3)] {
        let (address, connections) = stingy(reply_bytes, usize::MAX).await;
        let channel = plain(address, 4 << 20);
        for _ in 0..calls {
            assert_eq!(poll(&channel, &[1; 100]).await.unwrap(), vec![7; reply_bytes]);
        }
        assert_eq!(connections.load(Relaxed), 1);
    }
}

#[tokio::test]
async fn a_reply_past_the_limit_is_refused() {
    let (address, _) = stingy(8 << 20, usize::MAX).await;
    let channel = plain(address, 1000);
    for _ in 0..2 {
        assert_eq!(poll(&channel, KEY).await.unwrap_err().code(), Code::OutOfRange);
    }
}

#[tokio::test]
async fn a_connection_that_the_peer_closed_costs_no_call() {
    let (address, connections) = stingy(1, 3).await;
    let channel = plain(address, 100);
    for _ in 0..10 {
        poll(&channel, KEY).await.unwrap();
    }
    assert_eq!(connections.load(Relaxed), 5);
}

#[tokio::test]
async fn a_call_that_hangs_holds_up_no_other() {
    let (address, _) = stingy(1, usize::MAX).await;
    let channel = plain(address, 100);
    tokio::select! {
        biased;
        stalled = poll(&channel, b"stall") => panic!("{stalled:?}"),
        answered = poll(&channel, KEY) => assert_eq!(answered.unwrap(), [7][..]),
    }
    poll(&channel, KEY).await.unwrap();
}

#[tokio::test]
async fn a_frame_that_has_half_arrived_when_a_call_ends_is_read_by_the_next() {
    let ping = wire_frame(PING, 0, 0, b"8 bytes!");
    for cut in 1..ping.len() {
        let ping = ping.clone();
        let (address, peer) = once(async move |mut socket| {
            read_until(&mut socket, b"first").await;
            socket.write_all(&[&wire_reply(1), &ping[..cut]].concat()).await.unwrap();
            read_until(&mut socket, b"second").await;
            socket.write_all(&[&ping[cut..], &wire_reply(3)].concat()).await.unwrap();
            read_until(&mut socket, &wire_frame(PING, ACK, 0, b"8 bytes!")).await;
        })
        .await;
        let channel = plain(address, 100);
        for key in ["first", "second"] {
            assert_eq!(poll(&channel, key.as_bytes()).await.unwrap(), KEY);
        }
        peer.await.unwrap();
    }
}

#[tokio::test]
async fn no_damage_to_a_reply_causes_a_panic_or_a_hang() {
    let mut rng = fastrand::Rng::with_seed(0);
    let mut failures = 0;
    for _ in 0..500 {
        let mut reply = wire_reply(1);
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..reply.len());
            reply[at] = if rng.bool() { rng.u8(..) } else { rng.u8(..10) };
        }
        let (address, _) = once(async move |mut socket| {
            read_until(&mut socket, KEY).await;
            socket.write_all(&reply).await.unwrap();
        })
        .await;
        if let Err(status) = poll(&plain(address, 100), KEY).await {
            assert_ne!(status.code(), Code::DeadlineExceeded);
            failures += 1;
        }
    }
    assert!(failures > 100, "{failures}");
}
