//! `muster token`.

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use muster_common::settings::SELECTORS;
use muster_proto::Word;
use muster_proto::v1::*;

use super::{Format, Receipt};
use crate::client::Client;
use crate::terminal;

pub const EXAMPLES: &str = "\
Examples:
  muster token create --user alice
  muster token create --user gpu-7 --role node
  muster token list
  muster token revoke alice
  muster token release --all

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

        #[command(flatten)]
        receipt: Receipt,
    },
    /// List the tokens, without their secrets
    List(Format),
    /// End a token's calls at once, remove the nodes that joined with it, and hold the waiting runs of a user who has no other
    Revoke {
        /// A token's id, or a user's name for all of theirs
        id: String,

        #[command(flatten)]
        receipt: Receipt,
    },
    /// Let tokens work again that are held since a backup was restored; first revoke those that should stay gone
    Release {
        /// A token's id, or a user's name for all of theirs
        #[arg(required_unless_present = "all", value_parser = NonEmptyStringValueParser::new())]
        id: Option<String>,

        /// Every token that is held
        #[arg(long, conflicts_with = "id", help_heading = SELECTORS)]
        all: bool,

        #[command(flatten)]
        receipt: Receipt,
    },
}

fn role_parser() -> impl TypedValueParser<Value = Role> {
    let role = |word: String| Role::from_str_name(&format!("ROLE_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(["user", "admin", "node", "viewer"]).map(role)
}

impl Token {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::Create { user, role, receipt } => {
                let made = client.call(tokens::CREATE_TOKEN, &CreateTokenRequest { user, role: role.into() }).await?;
                receipt.print(&made, &made.token)?;
            }
            Self::List(format) => {
                let tokens = client.call(tokens::LIST_TOKENS, &ListTokensRequest {}).await?.tokens;
                if format.json {
                    return Ok(terminal::json(&tokens)?);
                }
                let row = |it: &TokenInfo| {
                    let role = it.role().word() + if it.held { " (held)" } else { "" };
                    [it.id.clone(), it.user.clone(), role, terminal::ago(it.created_at_ms)]
                };
                terminal::table(["ID", "USER", "ROLE", "AGE"], tokens.iter().map(row))?;
            }
            Self::Revoke { id, receipt } => {
                let revoked = client.call(tokens::REVOKE_TOKEN, &RevokeTokenRequest { id }).await?.tokens;
                receipt.conclude(&revoked)?;
                for token in revoked {
                    receipt.say(format_args!("Revoked the token {} of {}.", token.id, token.user))?;
                }
            }
            Self::Release { id, receipt, .. } => {
                let request = ReleaseTokensRequest { id: id.unwrap_or_default() };
                let released = client.call(tokens::RELEASE_TOKENS, &request).await?.tokens;
                receipt.conclude(&released)?;
                if released.is_empty() {
                    receipt.say("No token is held.")?;
                }
                for token in released {
                    receipt.say(format_args!("Released the token {} of {}.", token.id, token.user))?;
                }
            }
        }
        Ok(())
    }
}
