//! Hands a group of the launcher's flags on to a child, without knowing what is in it.

use std::ffi::OsString;
use std::process;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};

/// Repeats the flags of `Group` that were on the command line. The child inherits the variables.
/// A secret, which is a flag that hides its variable's value, travels in that variable, one on each line.
pub fn forward<Group: Args>(matches: &ArgMatches, child: &mut process::Command) {
    forward_except::<Group>(matches, child, &[]);
}

/// Likewise, but keeps some flags from the child, and their variables too.
pub fn forward_except<Group: Args>(matches: &ArgMatches, child: &mut process::Command, withheld: &[&str]) {
    for flag in Group::augment_args(Command::new("group")).get_arguments() {
        let id = flag.get_id().as_str();
        if withheld.contains(&id) {
            flag.get_env().map(|variable| child.env_remove(variable));
            continue;
        }
        let (Some(name), Some(ValueSource::CommandLine)) = (flag.get_long(), matches.value_source(id)) else {
            continue;
        };
        let values = matches.get_raw(id).into_iter().flatten();
        if let Some(variable) = flag.get_env().filter(|_| flag.is_hide_env_values_set()) {
            child.env(variable, values.collect::<Vec<_>>().join("\n".as_ref()));
            continue;
        }
        for value in values {
            let mut word = OsString::from(format!("--{name}"));
            if flag.get_action().takes_values() {
                word.extend(["=".as_ref(), value]);
            }
            child.arg(word);
        }
    }
}
