//! A real GCS, called through tonic's generated clients and channel, which share nothing with `muster_common::rpc`.

use bytes::Bytes;
use clap::Parser;
use muster_common::security::Security;
use muster_gcs::{Settings, Standalone};
use muster_proto::v1::cluster_client::ClusterClient;
use muster_proto::v1::event::Change;
use muster_proto::v1::kv_client::KvClient;
use muster_proto::v1::*;
use tonic::transport::Endpoint;
use tonic::{Code, Request};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    security: Security,
}

#[tokio::test]
async fn calls_pages_streams_and_refusals_are_what_tonic_expects() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().display();
    let flags = ["gcs", "--listen=127.0.0.1:0", &format!("--data-dir={path}"), &format!("--token-file={path}/token")];
    let Flags { settings, security } = Flags::parse_from(flags);
    let gcs = Standalone::start(&settings, &security, std::future::pending::<()>()).await.unwrap().unwrap();
    let channel = Endpoint::try_from(format!("http://{}", gcs.bound())).unwrap().connect_lazy();
    let bearer = format!("Bearer {}", gcs.token.secret());
    tokio::spawn(gcs.serve(std::future::pending::<()>()));

    let sign = move |mut request: Request<()>| {
        request.metadata_mut().insert("authorization", bearer.parse().unwrap());
        Ok(request)
    };
    let mut kv = KvClient::with_interceptor(channel.clone(), sign.clone());
    let mut cluster = ClusterClient::with_interceptor(channel.clone(), sign);
    let mut events = cluster.watch(WatchRequest::default()).await.unwrap().into_inner();

    // Larger than a stream's window, in both directions.
    let value = Bytes::from(vec![7; 3 << 20]);
    for key in ["a", "b", "c"] {
        let request = PutRequest { key: key.into(), value: value.clone(), ..PutRequest::default() };
        assert!(kv.put(request).await.unwrap().into_inner().added);
        let change = events.message().await.unwrap().unwrap().change;
        assert_eq!(change, Some(Change::Key(KeyChange { key: key.into(), deleted: false })));
    }
    let get = |key: &'static str| GetRequest { key: key.into(), ..GetRequest::default() };
    assert!(kv.get(get("b")).await.unwrap().into_inner().value == value);

    let mut list = async |page_size, page_token| {
        kv.list(ListRequest { page_size, page_token, ..ListRequest::default() }).await.unwrap().into_inner()
    };
    let first = list(2, Bytes::new()).await;
    let last = list(2, first.next_page_token).await;
    assert_eq!([first.keys, last.keys], [vec!["a", "b"], vec!["c"]]);
    assert!(last.next_page_token.is_empty());
    assert_eq!(list(0, Bytes::new()).await.keys, ["a", "b", "c"]);

    let missing = kv.get(get("é")).await.unwrap_err();
    assert_eq!((missing.code(), missing.message()), (Code::NotFound, "there is no key é"));
    assert_eq!(KvClient::new(channel).get(get("a")).await.unwrap_err().code(), Code::Unauthenticated);
}
