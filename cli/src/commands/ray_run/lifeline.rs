//! Cancels a Ray cluster whose client has been killed. Its nodes are too dear to keep for a command that nobody awaits.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use muster_common::discovery::Discovery;

use crate::client::Client;

/// A shell that reads a pipe from this process. If the pipe closes without a word, it cancels the run.
pub struct Lifeline(Child);

impl Lifeline {
    pub fn hold(run: &str, client: &Client, discovery: &Discovery) -> std::io::Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", r#"read -r word || exec "$0" cancel "$1""#]).arg(std::env::current_exe()?).arg(run);
        shell.envs(discovery.variables(client.channel.addresses()));
        shell.envs(client.dialer.token.as_ref().map(|token| ("MUSTER_TOKEN", token.secret())));
        let identity =
            [("MUSTER_TLS_CERT", &discovery.security.tls_cert), ("MUSTER_TLS_KEY", &discovery.security.tls_key)];
        shell.envs(identity.into_iter().filter_map(|(name, path)| Some((name, path.as_ref()?))));
        // In a group of its own, which a signal to the whole job spares.
        shell.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }

    /// For a run that has ended.
    pub fn release(mut self) {
        // If the shell is gone, there is nothing to tell it.
        let _ = self.0.stdin.take().map(|mut pipe| writeln!(pipe, "ended"));
        let _ = self.0.wait();
    }
}
