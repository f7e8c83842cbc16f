//! The `Tokens` service.

use std::sync::Arc;

use muster_common::rpc::Routes;
use muster_common::{require, text};
use muster_proto::Word;
use muster_proto::v1::*;
use tonic::Status;

use crate::Gcs;
use crate::nodes::{NodeEntry, death};

pub fn route(routes: &mut Routes, gcs: &Arc<Gcs>) {
    routes
        .unary(tokens::CREATE_TOKEN, gcs, create)
        .unary(tokens::LIST_TOKENS, gcs, async |gcs, _| Ok(ListTokensReply { tokens: gcs.tokens.list() }))
        .unary(tokens::REVOKE_TOKEN, gcs, revoke);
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

async fn revoke(gcs: Arc<Gcs>, request: RevokeTokenRequest) -> Result<ListTokensReply, Status> {
    let revocation = gcs.runs().request(|runs, turn| {
        let tokens = gcs.tokens.revoke(&request.id, turn);
        let joined_with_one =
            |node: &&NodeEntry| node.death.is_none() && tokens.iter().any(|it| it.id == node.token_id);
        for node in Vec::from_iter(turn.membership.all().filter(joined_with_one).map(|node| node.id)) {
            runs.mark_dead(node, death(DeathCause::Removed, "its token was revoked", turn.now), turn);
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
