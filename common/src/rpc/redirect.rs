//! The answer to a browser that was given `http://` for a port that needs TLS.

use std::convert::Infallible;
use std::io;

use axum::response::IntoResponse;
use http::StatusCode;
use http::header::{HOST, LOCATION};
use http::uri::Authority;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpStream;

pub(super) async fn to_https(socket: TcpStream) -> io::Result<()> {
    let answer = tower::service_fn(async |request: http::Request<_>| {
        let host = request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let advice = "From another machine, this port takes only https://.\n";
        Ok::<_, Infallible>(match host {
            Some(host) => {
                (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, format!("https://{host}/"))], advice).into_response()
            }
            None => (StatusCode::BAD_REQUEST, advice).into_response(),
        })
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().keep_alive(false).max_buf_size(64 << 10);
    builder.serve_connection(TokioIo::new(socket), TowerToHyperService::new(answer)).await.map_err(io::Error::other)
}
