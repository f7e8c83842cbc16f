//! Reads a history from stdin, and prints each key whose calls have no legal order. The checker is todc-utils's, which
//! implements the algorithm of Wing, Gong and Lowe.
//!
//! A line is `KEY put|get VALUE CALLED RETURNED`, and the last three are integers. A key starts at 0.

use std::collections::BTreeMap;
use std::error::Error;

use todc_utils::specifications::register::{RegisterOperation, RegisterSpecification};
use todc_utils::{Action, History, WGLChecker};

/// When it happened, the number of its call, and what.
type Step = (u64, usize, Action<RegisterOperation<u64>>);

fn main() -> Result<(), Box<dyn Error>> {
    let mut histories = BTreeMap::<String, Vec<Step>>::new();
    for line in std::io::stdin().lines() {
        let line = line?;
        let [key, kind, value, called, returned] = Vec::from_iter(line.split(' '))[..] else {
            return Err(format!("cannot read {line:?}").into());
        };
        let value = value.parse()?;
        let operation =
            if kind == "put" { RegisterOperation::Write(value) } else { RegisterOperation::Read(Some(value)) };
        let steps = histories.entry(key.into()).or_default();
        let call = steps.len() / 2;
        steps.push((called.parse()?, call, Action::Call(operation)));
        steps.push((returned.parse()?, call, Action::Response(operation)));
    }
    for (key, mut steps) in histories {
        steps.sort_by_key(|(time, ..)| *time);
        let history = History::from_actions(steps.into_iter().map(|(_, call, action)| (call, action)).collect());
        if !WGLChecker::<RegisterSpecification<u64>>::is_linearizable(history) {
            println!("{key}");
        }
    }
    Ok(())
}
