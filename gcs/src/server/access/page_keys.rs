//! The key that a browser holds. It opens the console's data alone, so a link that leaks cannot run a command.
//!
//! It names its maker's token and its end, under a MAC that any GCS of the cluster can check. So none is stored.

use muster_common::rpc::Caller;
use muster_common::{Address, Time, Token};
use subtle::ConstantTimeEq;
use tonic::Status;

/// In place of an id, for the cluster's own token.
const CLUSTER: &str = "cluster";

/// Where a browser trades a token for a key. It is no data, so a key cannot make another.
pub const SIGN_IN: &str = "/sign-in";

pub fn is_console_data(path: &str) -> bool {
    path.starts_with("/api/")
}

/// With `run`, it opens that run's page. All is in the fragment, which a browser sends to no server.
pub fn sign_in_link(address: &Address, tls: bool, key: Option<&str>, run: Option<&str>) -> String {
    let given = [("run", run), ("key", key)].into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
    let link = format!("{}://{address}/#{}", if tls { "https" } else { "http" }, Vec::from_iter(given).join("&"));
    link.trim_end_matches('#').into()
}

pub fn make_page_key(cluster: &Token, maker: &Caller, ends: Time) -> String {
    let claim = format!("{}.{}", maker.token().map_or(CLUSTER, |token| &token.info.id), ends.unix_ms());
    format!("{claim}.{}", mac(cluster, &claim).secret())
}

/// Whose token a key was made with.
#[derive(Debug, PartialEq)]
pub(super) enum Maker<'a> {
    Cluster,
    /// By its id.
    Named(&'a str),
}

/// `None` if it is no key of this cluster's.
pub(super) fn check_page_key<'a>(cluster: &Token, key: &'a str, now: Time) -> Option<Result<Maker<'a>, Status>> {
    let (claim, shown) = key.rsplit_once('.')?;
    let (maker, ends_ms) =
        claim.split_once('.').filter(|_| mac(cluster, claim).secret().as_bytes().ct_eq(shown.as_bytes()).into())?;
    Some(match maker {
        _ if now.unix_ms() >= ends_ms.parse().ok()? => Err(Status::unauthenticated("the link has expired")),
        CLUSTER => Ok(Maker::Cluster),
        id => Ok(Maker::Named(id)),
    })
}

fn mac(cluster: &Token, claim: &str) -> Token {
    cluster.derive(&format!("page key {claim}"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_key_works_until_its_end_and_no_part_of_it_can_be_changed() {
        let (cluster, now) = (Token::random(), Time::now());
        let ends = now + Duration::from_secs(60);
        let key = make_page_key(&cluster, &Caller::Cluster, ends);
        assert_eq!(check_page_key(&cluster, &key, now).unwrap().unwrap(), Maker::Cluster);
        assert!(check_page_key(&cluster, &key, ends).unwrap().is_err());
        assert!(check_page_key(&Token::random(), &key, now).is_none());
        for at in 0..key.len() {
            let changed = format!("{}{}{}", &key[..at], if &key[at..=at] == "9" { 8 } else { 9 }, &key[at + 1..]);
            assert!(check_page_key(&cluster, &changed, now).is_none(), "{changed}");
        }
    }
}
