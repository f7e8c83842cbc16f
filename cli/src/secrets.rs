//! Keeps this process's secrets out of its entry in `/proc`, where the commands that run beside it could read them.
//!
//! `/proc/PID/environ` and `cmdline` show the memory in which the kernel first put those strings, whatever has been
//! done to the environment since. So that memory is overwritten.
#![allow(unsafe_code, reason = "no safe interface reaches the strings that a process was started with")]

use std::ffi::{CStr, OsString, c_char};
use std::ops::Range;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

unsafe extern "C" {
    static mut environ: *mut *mut c_char;
    /// The first argument. The others follow it, each after the NUL of the one before.
    static program_invocation_name: *mut c_char;
}

/// The environment reads as before from within, and as empty from without. `arguments` is a copy of the process's.
///
/// # Safety
/// No other thread may exist yet.
pub unsafe fn hide(arguments: &[OsString]) {
    // SAFETY: nothing else reads or writes the environment or the arguments meanwhile.
    unsafe {
        move_environment();
        mask_logins(arguments);
    }
    // Closes `/proc/PID/mem`, and ptrace, to all but root. Where a sandbox forbids this, the rest still holds.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}

/// All of it, since a token may be there under any name.
unsafe fn move_environment() {
    // SAFETY: `environ` is null or a writable array of writable C strings that ends with null. The copies live for ever.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            let original = *entry;
            let copy = CStr::from_ptr(original).to_owned();
            original.write_bytes(0, copy.count_bytes());
            *entry = copy.into_raw();
            entry = entry.add(1);
        }
    }
}

unsafe fn mask_logins(arguments: &[OsString]) {
    // SAFETY: Linux lays the arguments end to end in writable memory, and each is compared before it is written to.
    unsafe {
        let mut original = program_invocation_name;
        for argument in arguments.iter().map(|argument| argument.as_encoded_bytes()) {
            if original.is_null() || CStr::from_ptr(original).to_bytes() != argument {
                return;
            }
            if let Some(login) = login_in_url(argument) {
                original.add(login.start).write_bytes(b'*', login.len());
            }
            original = original.add(argument.len() + 1);
        }
    }
}

/// Where `USER:PASSWORD` is in `redis://USER:PASSWORD@HOST`.
fn login_in_url(argument: &[u8]) -> Option<Range<usize>> {
    let start = argument.windows(3).position(|bytes| bytes == b"://")? + 3;
    let end = argument.iter().rposition(|byte| *byte == b'@')?;
    (start < end).then_some(start..end)
}
