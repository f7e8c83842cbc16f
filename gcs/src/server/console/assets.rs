//! The files in `web`. They hold no data, so anyone may have them.

use axum::response::Response;
use http::header::CONTENT_TYPE;

use super::reply::guarded;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("web/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embed![
    "api.js",
    "chart.js",
    "connection.js",
    "console.css",
    "dom.js",
    "failures.js",
    "format.js",
    "gpus.js",
    "index.html",
    "internals.js",
    "main.js",
    "map.js",
    "members.js",
    "node.js",
    "nodes.js",
    "output.js",
    "overview.js",
    "owners.js",
    "parts.js",
    "place.js",
    "poll.js",
    "problems.js",
    "queue.js",
    "ray-work.js",
    "run.js",
    "runs.js",
    "sign-in.js",
    "stream.js",
    "terminal.js",
];

pub fn find(path: &str) -> Option<Response> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let kind = match name.rsplit_once('.')? {
        (_, "html") => "text/html; charset=utf-8",
        (_, "css") => "text/css",
        _ => "text/javascript",
    };
    Some(guarded(([(CONTENT_TYPE, kind)], *text)))
}
