//! The leader's choice of the active head. None of it is stored: the heads repeat their offers to each new leader.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_common::Time;
use muster_proto::heads::OfferRequest;

/// Several times the period of offers.
const OFFER_LASTS: Duration = Duration::from_secs(3);
const MAX_STANDBYS: usize = 16;

#[derive(Clone, Copy)]
pub enum ActiveHead {
    None,
    Answering,
    /// For so long that a standby serves the cluster better.
    Silent,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    StandBy,
    Found,
    /// In place of any other head.
    Register,
}

/// Heads are known by the addresses of their GCSs, and each has the time of its latest offer.
#[derive(Default)]
pub struct Succession {
    /// The head that is starting the cluster, and whose raylet has yet to register.
    founder: Option<(String, Time)>,
    standbys: BTreeMap<String, Time>,
}

impl Succession {
    /// For a head whose node the cluster does not know. `session` is the cluster's, if it has one.
    pub fn decide(&mut self, offer: &OfferRequest, active: ActiveHead, session: Option<&[u8]>, now: Time) -> Decision {
        let is_of_another = |address: &String, at: Time| *address != offer.address && now < at + OFFER_LASTS;
        self.founder.take_if(|(address, at)| !is_of_another(address, *at));
        self.standbys.retain(|address, at| is_of_another(address, *at));

        let has_raylet = !offer.node_info.is_empty();
        // `ray start` fails if its first write succeeds in a cluster that has another session's name.
        let may_found =
            offer.starting_session.as_ref().is_some_and(|own| session.is_none_or(|it| it == own.as_bytes()));
        match active {
            ActiveHead::None | ActiveHead::Silent if self.founder.is_none() && has_raylet => Decision::Register,
            ActiveHead::None if self.founder.is_none() && may_found => {
                self.founder = Some((offer.address.clone(), now));
                Decision::Found
            }
            _ => {
                if has_raylet && self.standbys.len() < MAX_STANDBYS {
                    self.standbys.insert(offer.address.clone(), now);
                }
                Decision::StandBy
            }
        }
    }

    /// The heads that could take over now.
    pub fn standbys(&self, now: Time) -> Vec<String> {
        self.standbys.iter().filter(|(_, at)| now < **at + OFFER_LASTS).map(|(address, _)| address.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starting(address: &str) -> OfferRequest {
        OfferRequest { address: address.into(), starting_session: Some(address.into()), ..OfferRequest::default() }
    }

    fn ready(address: &str) -> OfferRequest {
        OfferRequest { address: address.into(), node_info: "a raylet".into(), ..OfferRequest::default() }
    }

    #[test]
    fn one_head_founds_the_cluster_and_no_other_takes_its_place_while_it_starts() {
        let (mut heads, now) = (Succession::default(), Time::default());
        assert_eq!(heads.decide(&starting("a"), ActiveHead::None, None, now), Decision::Found);
        assert_eq!(heads.decide(&starting("b"), ActiveHead::None, None, now), Decision::StandBy);
        assert_eq!(heads.decide(&ready("b"), ActiveHead::None, Some(b"a"), now), Decision::StandBy);
        assert_eq!(heads.decide(&starting("a"), ActiveHead::None, Some(b"a"), now), Decision::Found);
        assert_eq!(heads.decide(&ready("b"), ActiveHead::None, Some(b"a"), now + OFFER_LASTS), Decision::Register);
    }

    #[test]
    fn a_head_of_another_session_waits_for_its_raylet() {
        let (mut heads, now) = (Succession::default(), Time::default());
        assert_eq!(heads.decide(&starting("b"), ActiveHead::None, Some(b"a"), now), Decision::StandBy);
        assert_eq!(heads.standbys(now), [""; 0]);
        assert_eq!(heads.decide(&ready("b"), ActiveHead::None, Some(b"a"), now), Decision::Register);
    }

    #[test]
    fn a_standby_is_listed_while_it_offers_and_replaces_only_a_silent_head() {
        let (mut heads, now) = (Succession::default(), Time::default());
        assert_eq!(heads.decide(&ready("b"), ActiveHead::Answering, None, now), Decision::StandBy);
        assert_eq!((heads.standbys(now), heads.standbys(now + OFFER_LASTS)), (vec!["b".into()], vec![]));
        assert_eq!(heads.decide(&ready("b"), ActiveHead::Silent, None, now), Decision::Register);
        assert_eq!(heads.standbys(now), [""; 0]);
    }
}
