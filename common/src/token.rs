//! The secret that a caller shows: the cluster's own, or one with a name and a role.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, ensure};
use http::HeaderValue;
use muster_proto::Word;
use muster_proto::v1::Role;
use parking_lot::Mutex;
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::id::Id;
use crate::tls::Proof;
use crate::{Time, files};

const SCHEME: &str = "Bearer ";
const NAMED_PREFIX: &str = "muster_";

/// Held as the `authorization` header that carries it. It has no `Debug` or `Display`, so it cannot be logged by
/// accident.
#[derive(Clone)]
pub struct Token(HeaderValue);

impl Token {
    pub fn new(secret: &str) -> anyhow::Result<Self> {
        let secret = secret.trim_start_matches('\u{feff}').trim();
        ensure!(!secret.is_empty(), "the token is empty");
        ensure!(secret.bytes().all(|byte| matches!(byte, b' '..=b'~')), "the token must be one line of ASCII");
        Ok(Self(HeaderValue::try_from(format!("{SCHEME}{secret}"))?))
    }

    pub fn random() -> Self {
        Self::new(&Id::<32, 't'>::random().to_string()).expect("hex is ASCII")
    }

    /// It starts with its role, so that a person, or a scanner for leaks, can tell what it is.
    pub fn named(role: Role) -> Self {
        Self::new(&format!("{NAMED_PREFIX}{}_{}", role.word(), Self::random().secret())).expect("it is ASCII")
    }

    /// Whether it has the form that [`Token::named`] gives.
    pub fn is_named(&self) -> bool {
        let parts = self.secret().strip_prefix(NAMED_PREFIX).and_then(|rest| rest.split_once('_'));
        parts.is_some_and(|(_, random)| random.len() == 64)
    }

    pub fn default_file() -> PathBuf {
        files::home().join("token")
    }

    /// `None` if the variable is unset or empty.
    pub fn from_variable(name: &str) -> anyhow::Result<Option<Self>> {
        let secret = env::var(name).ok().filter(|secret| !secret.is_empty());
        secret.map(|secret| Self::new(&secret).with_context(|| format!("cannot use {name}"))).transpose()
    }

    /// `None` if there is no such file.
    pub fn from_file(path: &Path) -> anyhow::Result<Option<Self>> {
        let read = || if path.try_exists()? { Self::new(&fs::read_to_string(path)?).map(Some) } else { Ok(None) };
        read().with_context(|| format!("cannot use the token file {}", path.display()))
    }

    /// Looks where Ray does, in a process whose environment `variable` reads.
    pub fn of_ray(variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Option<Self>> {
        let variable = |name| variable(name).filter(|value| !value.is_empty());
        if let Some(secret) = variable("RAY_AUTH_TOKEN") {
            return Self::new(&secret).map(Some).context("cannot use RAY_AUTH_TOKEN");
        }
        let home = variable("HOME").map(PathBuf::from).or_else(env::home_dir).unwrap_or_default();
        Self::from_file(&variable("RAY_AUTH_TOKEN_PATH").map_or_else(|| home.join(".ray/auth_token"), Into::into))
    }

    /// A second secret for one `purpose`, from which this one cannot be worked out.
    pub fn derive(&self, purpose: &str) -> Self {
        Self::new(&hex::encode(self.derive_bytes(purpose))).expect("hex is ASCII")
    }

    pub fn derive_bytes(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.secret().as_bytes()), purpose.as_bytes());
        tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    /// What the GCS shows to one node. Whoever takes that node's port after its death learns nothing of use.
    pub fn for_node(&self, node: &crate::NodeId) -> Self {
        self.derive(&format!("node {node}"))
    }

    /// From what [`Token::for_node`] gave: that with which a raylet asks whether its token is gone, and that with which the
    /// GCS says so. Neither can then show a token, and whoever has taken the GCS's port must not end the node's work.
    pub fn proofs_of_dismissal(&self) -> [[u8; 32]; 2] {
        ["asking about a refusal", "dismissal"].map(|purpose| self.derive_bytes(purpose))
    }

    /// What one GCS of a cluster proves to another that it holds.
    pub fn for_members(&self) -> Self {
        self.derive("members")
    }

    /// The one that an `authorization` header carries.
    pub fn in_header(header: &HeaderValue) -> Option<Self> {
        let (scheme, secret) = header.to_str().ok()?.split_at_checked(SCHEME.len())?;
        if scheme.eq_ignore_ascii_case(SCHEME) { Self::new(secret).ok() } else { None }
    }

    /// `None` unless a client that asks for the proof `name` holds this token.
    pub fn proof(&self, name: &str) -> Option<Proof> {
        Some(Proof::of(self)).filter(|proof| proof.is_named(name))
    }

    /// What it can be looked up by, in a table that must not give it away.
    pub fn digest(&self) -> [u8; 32] {
        self.derive_bytes("digest")
    }

    pub fn header(&self) -> HeaderValue {
        self.0.clone()
    }

    /// Takes the same time wherever the two differ.
    pub fn is_in(&self, header: &HeaderValue) -> bool {
        header.as_bytes().split_at_checked(SCHEME.len()).is_some_and(|(scheme, secret)| {
            scheme.eq_ignore_ascii_case(SCHEME.as_bytes()) && secret.ct_eq(&self.0.as_bytes()[SCHEME.len()..]).into()
        })
    }

    /// Whether `text` gives the secret away. A short one must be the whole text, or it would be found in `PATH`.
    pub fn leaks_in(&self, text: &str) -> bool {
        text.trim() == self.secret() || (self.secret().len() >= 8 && text.contains(self.secret()))
    }

    pub fn secret(&self) -> &str {
        &self.0.to_str().expect("checked to be ASCII")[SCHEME.len()..]
    }
}

/// A token in a file that is replaced now and then.
pub struct TokenFile {
    path: PathBuf,
    last_read: Mutex<(Token, Time)>,
}

impl TokenFile {
    pub fn open(path: PathBuf) -> anyhow::Result<Self> {
        let token = Token::from_file(&path)?.with_context(|| format!("there is no token at {}", path.display()))?;
        Ok(Self { path, last_read: Mutex::new((token, Time::now())) })
    }

    /// If the file cannot be read, the last one stays.
    pub fn current(&self) -> Token {
        const READ_EVERY: Duration = Duration::from_secs(5);
        let (token, read_at) = &mut *self.last_read.lock();
        if *read_at + READ_EVERY < Time::now() {
            *read_at = Time::now();
            if let Ok(Some(newer)) = Token::from_file(&self.path) {
                *token = newer;
            }
        }
        token.clone()
    }
}
