use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use muster_proto::v1::{GetReply, GetRequest, ListRequest, kv};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinHandle;
use tonic::{Code, Status};

use super::limits::{GRACE, MAX_CONNECTIONS, UnauthenticatedConnections};
use super::*;
use crate::Token;
use crate::tls::proof;

const KEY: &[u8] = b"a key that is as good as a secret";

/// Its `Get` answers with the key.
async fn echo(token: &Token) -> (SocketAddr, Serving) {
    let listener = Listener::bind(&"127.0.0.1:0".parse().unwrap()).await.unwrap();
    let mut routes = Routes::default();
    routes.limit_requests(100).unary(kv::GET, &Arc::new(()), async |_, request| match request.key.is_empty() {
        true => Err(unavailable("it is resting")),
        false => Ok(GetReply { value: request.key }),
    });
    (listener.address, listener.spawn(routes, Arc::new(TokenAuthenticator(token.clone()))))
}

fn dialer(token: &Token) -> Dialer {
    Dialer { token: Some(token.clone()), reply_limit: 100, ..Dialer::default() }
}

async fn get(channel: &Channel, key: &[u8]) -> Result<Bytes, Status> {
    let request = GetRequest { key: key.to_vec().into(), ..GetRequest::default() };
    Ok(channel.call(kv::GET, &request).await?.value)
}

/// Listens for one connection.
async fn once<F>(serve: impl FnOnce(TcpStream) -> F + Send + 'static) -> (SocketAddr, JoinHandle<F::Output>)
where
    F: Future<Output: Send + 'static> + Send,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (listener.local_addr().unwrap(), tokio::spawn(async move { serve(listener.accept().await.unwrap().0).await }))
}

#[tokio::test]
async fn each_way_of_failing_can_be_told_apart() {
    let token = Token::random();
    let (address, server) = echo(&token).await;
    for plaintext in [Plaintext::OnLoopback, Plaintext::Anywhere] {
        let channel = Dialer { plaintext, ..dialer(&token) }.channel(address);
        assert_eq!(get(&channel, KEY).await.unwrap(), KEY);
        assert!(is_explained(&get(&channel, b"").await.unwrap_err()));
        assert_eq!(get(&channel, &[0; 101]).await.unwrap_err().code(), Code::OutOfRange);
        assert_eq!(channel.call(kv::LIST, &ListRequest::default()).await.unwrap_err().code(), Code::Unimplemented);
        let wrong = Dialer { plaintext, ..dialer(&Token::random()) }.channel(address);
        assert_eq!(get(&wrong, KEY).await.unwrap_err().code(), Code::Unauthenticated);
    }
    server.close(Duration::ZERO).await;
    tokio::task::yield_now().await;
    let refusal = get(&dialer(&token).channel(address), KEY).await.unwrap_err();
    assert!(was_refused(&refusal) && !is_explained(&refusal));
}

#[tokio::test]
async fn a_server_with_another_key_is_sent_nothing() {
    let (address, impostor) = once(async |socket| {
        tokio_rustls::TlsAcceptor::from(proof::server(Some(&proof::Proof::of(&Token::random()))))
            .accept(socket)
            .await
            .is_ok()
    })
    .await;
    let refusal = get(&dialer(&Token::random()).channel(address), KEY).await.unwrap_err();
    assert!(was_another_process(&refusal) && refusal.message().contains("cannot prove"), "{refusal}");
    assert!(!impostor.await.unwrap());
}

#[tokio::test]
async fn a_relay_works_and_reads_nothing() {
    let token = Token::random();
    let (server, _server) = echo(&token).await;
    for (plaintext, is_readable) in [(Plaintext::OnLoopback, false), (Plaintext::Anywhere, true)] {
        let (address, relay) = once(async move |client| {
            let (mut from_client, mut to_client) = client.into_split();
            let (mut from_server, mut to_server) = TcpStream::connect(server).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
            let mut heard = Vec::new();
            while let Ok(count @ 1..) = from_client.read_buf(&mut heard).await {
                let _ = to_server.write_all(&heard[heard.len() - count..]).await;
            }
            heard
        })
        .await;
        let channel = Dialer { plaintext, ..dialer(&token) }.channel(address);
        assert_eq!(get(&channel, KEY).await.unwrap(), KEY);
        channel.close();
        assert_eq!(relay.await.unwrap().windows(KEY.len()).any(|bytes| bytes == KEY), is_readable);
    }
}

#[tokio::test(start_paused = true)]
async fn a_patient_call_outlasts_a_thin_link_and_not_a_silent_server() {
    const PATIENCE: Duration = Duration::from_secs(15);
    let token = Token::random();
    let listener = Listener::bind(&"127.0.0.1:0".parse().unwrap()).await.unwrap();
    let mut routes = Routes::default();
    routes.limit_requests(LARGEST_MESSAGE).unary(kv::GET, &Arc::new(()), async |_, request| match request.key.len() {
        0 => std::future::pending().await,
        length => Ok(GetReply { value: vec![0; length.max(4 << 20)].into() }),
    });
    let (server, _server) = (listener.address, listener.spawn(routes, Arc::new(TokenAuthenticator(token.clone()))));
    let (address, _thin_link) = once(async move |client| {
        let trickle = async |mut from: OwnedReadHalf, mut to: OwnedWriteHalf| {
            let mut chunk = [0; 16 << 10];
            to.as_ref().set_nodelay(true).unwrap();
            while let Ok(count @ 1..) = from.read(&mut chunk).await {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let _ = to.write_all(&chunk[..count]).await;
            }
        };
        let (client, server) = (client.into_split(), TcpStream::connect(server).await.unwrap().into_split());
        tokio::join!(trickle(client.0, server.1), trickle(server.0, client.1));
    })
    .await;
    // The clock jumps to the next timer whenever the sockets are idle, so there is always one that is near.
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
    let channel = Dialer { reply_limit: LARGEST_MESSAGE, ..dialer(&token) }.channel(address);
    for (key_bytes, code) in [(1, Code::Ok), (4 << 20, Code::Ok), (0, Code::DeadlineExceeded)] {
        let request = GetRequest { key: vec![0; key_bytes].into(), ..GetRequest::default() };
        let began = tokio::time::Instant::now();
        let outcome = channel.call_patiently(PATIENCE, kv::GET, &request).await;
        assert_eq!(outcome.map_or_else(|status| status.code(), |_| Code::Ok), code);
        assert!(began.elapsed() >= PATIENCE);
    }
}

#[tokio::test]
async fn a_second_address_is_tried_while_the_first_drops_packets() {
    // With its backlog full, a listener lets further connections time out.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let silent = socket.listen(0).unwrap();
    let _backlog = TcpStream::connect(silent.local_addr().unwrap()).await.unwrap();
    let working = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addresses = [&silent, &working].map(|listener| listener.local_addr().unwrap());
    assert_eq!(dial::connect_to_any(addresses.into()).await.unwrap().peer_addr().unwrap(), addresses[1]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_connections_waits_and_only_one_past_its_grace_is_evicted() {
    let (table, peer) = (Arc::<UnauthenticatedConnections>::default(), "127.0.0.1:1".parse().unwrap());
    let began = tokio::time::Instant::now();
    let mut connections = Vec::new();
    for _ in 0..MAX_CONNECTIONS {
        connections.push(table.admit(peer).await);
    }
    let (newcomer, ()) = tokio::join!(biased; table.admit(peer), async { connections[5].on_authenticated() });
    assert!(began.elapsed().is_zero() && connections[0].auth_deadline().now_or_never().is_none());

    table.admit(newcomer.peer).await;
    assert_eq!(began.elapsed(), GRACE);
    assert!(connections[0].auth_deadline().now_or_never().is_some());
    assert!(connections[1].auth_deadline().now_or_never().is_none());
}
