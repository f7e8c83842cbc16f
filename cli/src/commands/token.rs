//! `muster token`.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use muster_common::settings::SELECTORS;
use muster_proto::Word;
use muster_proto::v1::*;

use super::Format;
use crate::client::Client;
use crate::terminal::{self, line};

pub const EXAMPLES: &str = "\
Examples:
  muster token create --user alice
  muster token create --user gpu-7 --role node
  muster token list
  muster token revoke alice

A user runs work and changes their own, a viewer reads, a node joins and reports, and an admin does all.";

#[derive(clap::Subcommand)]
pub enum Token {
    /// Make a token, and print it; it cannot be shown again
    Create {
        /// Whose it is, which is the owner of what it runs
        #[arg(long, value_name = "NAME", help_heading = SELECTORS)]
        user: String,

        #[arg(long, default_value = "user", value_parser = role_parser(), help_heading = SELECTORS)]
        role: Role,
    },
    /// List the tokens, without their secrets
    List(Format),
    /// End a token's calls at once, and remove the nodes that joined with it; runs go on
    Revoke {
        /// A token's id, or a user's name for all of theirs
        id: String,
    },
}

fn role_parser() -> impl TypedValueParser<Value = Role> {
    let role = |word: String| Role::from_str_name(&format!("ROLE_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(["user", "admin", "node", "viewer"]).map(role)
}

impl Token {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Create { user, role } => {
                line(client.call(tokens::CREATE_TOKEN, &CreateTokenRequest { user, role: role.into() }).await?.token)?;
            }
            Self::List(format) => {
                let tokens = client.call(tokens::LIST_TOKENS, &ListTokensRequest {}).await?.tokens;
                if format.json {
                    return Ok(terminal::json(&tokens)?);
                }
                let row = |it: &TokenInfo| {
                    [it.id.clone(), it.user.clone(), it.role().word(), terminal::ago(it.created_at_ms)]
                };
                terminal::table(["ID", "USER", "ROLE", "AGE"], tokens.iter().map(row))?;
            }
            Self::Revoke { id } => {
                for token in client.call(tokens::REVOKE_TOKEN, &RevokeTokenRequest { id }).await?.tokens {
                    line(format_args!("Revoked the token {} of {}.", token.id, token.user))?;
                }
            }
        }
        Ok(())
    }
}
