//! Signals, by the names that people give them.

use crate::{Invalid, text};

const NAMES: [(&str, i32); 18] = [
    ("HUP", libc::SIGHUP),
    ("INT", libc::SIGINT),
    ("QUIT", libc::SIGQUIT),
    ("ABRT", libc::SIGABRT),
    ("KILL", libc::SIGKILL),
    ("USR1", libc::SIGUSR1),
    ("USR2", libc::SIGUSR2),
    ("PIPE", libc::SIGPIPE),
    ("ALRM", libc::SIGALRM),
    ("TERM", libc::SIGTERM),
    ("CONT", libc::SIGCONT),
    ("STOP", libc::SIGSTOP),
    ("TSTP", libc::SIGTSTP),
    ("URG", libc::SIGURG),
    ("XCPU", libc::SIGXCPU),
    ("PROF", libc::SIGPROF),
    ("WINCH", libc::SIGWINCH),
    ("PWR", libc::SIGPWR),
];

/// Reads `USR1`, `sigusr1` or `10`.
pub fn parse(word: &str) -> Result<u32, Invalid> {
    let name = word.trim().to_uppercase();
    let named = NAMES.iter().find(|(known, _)| *known == name.trim_start_matches("SIG"));
    let number = named.map(|(_, number)| *number as u32).or(name.parse().ok());
    number.filter(|number| exists(*number)).ok_or_else(|| {
        Invalid(format!("there is no signal {}: name one such as USR1, TERM or INT", text::excerpt(word)))
    })
}

/// Real-time signals do not count.
pub fn exists(number: u32) -> bool {
    (1..32).contains(&number)
}

pub fn can_be_handled(number: u32) -> bool {
    exists(number) && ![libc::SIGKILL, libc::SIGSTOP].contains(&(number as i32))
}

pub fn name(number: u32) -> String {
    let named = NAMES.iter().find(|(_, known)| *known as u32 == number);
    named.map_or_else(|| number.to_string(), |(name, _)| (*name).into())
}
