//! The `Tokens` service.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use muster_common::rpc::{Caller, Routes};
use muster_common::{Time, require, text};
use muster_proto::Word;
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::nodes::{NodeEntry, death};
use crate::server::access::make_page_key;

const USUAL_LINK: Duration = Duration::from_hours(12);
const LONGEST_LINK: Duration = Duration::from_hours(30 * 24);

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(tokens::CREATE_TOKEN, gcs, create)
        .unary(tokens::LIST_TOKENS, gcs, async |gcs, _| Ok(ListTokensReply { tokens: gcs.tokens.list() }))
        .unary_by(tokens::REVOKE_TOKEN, gcs, revoke)
        .unary(tokens::RELEASE_TOKENS, gcs, release)
        .unary_by(tokens::CREATE_PAGE_KEY, gcs, create_page_key);
}

async fn create(gcs: Arc<Gcs>, request: CreateTokenRequest) -> Result<CreateTokenReply, Status> {
    text::check_name("a user's name", &request.user)?;
    require!(request.user.trim() == request.user, "a user's name cannot start or end with a space");
    require!(!request.user.contains('/'), "a user's name cannot hold a slash, which ends it in their keys");
    let role = match Role::try_from(request.role) {
        Ok(Role::Unspecified) => Role::User,
        Ok(role) => role,
        Err(_) => return Err(Status::invalid_argument("the roles are user, admin, node and viewer")),
    };
    let creation = gcs.runs().request(|_, turn| gcs.tokens.create(request.user, role, turn));
    let (info, token) = creation.await??;
    tracing::info!(id = info.id, user = info.user, role = role.word(), "made a token");
    Ok(CreateTokenReply { info: Some(info), token: token.secret().into() })
}

async fn revoke(gcs: Arc<Gcs>, caller: Caller, request: RevokeTokenRequest) -> Result<ListTokensReply, Status> {
    let revocation = gcs.runs().request(|runs, turn| {
        let tokens = gcs.tokens.revoke(&request.id, turn);
        let joined_with_one =
            |node: &&NodeEntry| node.death.is_none() && tokens.iter().any(|it| it.id == node.token_id);
        for node in Vec::from_iter(turn.membership.all().filter(joined_with_one).map(|node| node.id)) {
            runs.mark_dead(node, death(DeathCause::Removed, "its token was revoked", turn.now), turn);
        }
        let owners = BTreeSet::from_iter(tokens.iter().filter(|it| it.role().can_work()).map(|it| &it.user));
        for owner in owners.into_iter().filter(|owner| !gcs.tokens.can_work(owner)) {
            runs.hold_all_of(owner, caller.token().map_or("", |token| &token.info.user), turn);
        }
        tokens
    });
    let tokens = revocation.await?;
    if tokens.is_empty() {
        let shown = text::excerpt(&request.id);
        return Err(Status::not_found(format!(
            "no token has the id or the user {shown}; `muster token list` shows them"
        )));
    }
    tokens.iter().for_each(|token| tracing::info!(id = token.id, user = token.user, "revoked a token"));
    Ok(ListTokensReply { tokens })
}

async fn release(gcs: Arc<Gcs>, request: ReleaseTokensRequest) -> Result<ListTokensReply, Status> {
    let tokens = gcs.runs().request(|_, turn| gcs.tokens.release(&request.id, turn)).await?;
    if tokens.is_empty() && !request.id.is_empty() {
        let shown = text::excerpt(&request.id);
        return Err(Status::not_found(format!(
            "no token that is held has the id or the user {shown}; `muster token list` shows them"
        )));
    }
    tokens.iter().for_each(|token| tracing::info!(id = token.id, user = token.user, "released a token"));
    Ok(ListTokensReply { tokens })
}

pub async fn create_page_key(gcs: Arc<Gcs>, caller: Caller, request: CreatePageKeyRequest) -> Result<PageKey, Status> {
    let cluster = gcs.token.as_ref().ok_or_else(|| Status::failed_precondition("the cluster has no token"))?;
    let valid_for = if request.valid_for_ms == 0 { USUAL_LINK } else { Duration::from_millis(request.valid_for_ms) };
    require!(valid_for <= LONGEST_LINK, "a link can be valid for at most 30 days");
    Ok(PageKey { key: make_page_key(cluster, &caller, Time::now() + valid_for) })
}
