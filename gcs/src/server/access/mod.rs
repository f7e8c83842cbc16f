//! Who may call what.

mod authenticator;
mod page_keys;
mod roles;
mod tokens;

pub(super) use authenticator::FrontAuthenticator;
pub use page_keys::{SIGN_IN, is_console_data, make_page_key, sign_in_link};
pub use roles::{require_owner, user_of};
pub use tokens::{Tokens, hold_if_restored};
