//! The definition of the command line as a whole, and what the modules' tests share.

use clap::{CommandFactory, Parser};
use proptest::test_runner::{Config, RngSeed};

use crate::Cli;

/// Makes a property test try the same cases in every run.
pub(crate) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn arguments_are_consistent() {
    Cli::command().debug_assert();
}

/// The words of each call of `headspan` in the examples that end a command's help.
fn examples(command: &clap::Command) -> Vec<Vec<String>> {
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let help = help.replace("\\\n", "");
    let lines = help.lines().skip_while(|line| !matches!(*line, "Example:" | "Examples:")).skip(1);
    let lines = lines.take_while(|line| !line.is_empty());
    let call = |words: &[String]| {
        let launcher = if words[0] == "mpirun" { words.len() } else { 0 };
        let start = words.iter().position(|word| word == "headspan")?;
        (start <= launcher).then(|| words[start..].to_vec())
    };
    let calls = |line| {
        let words = shell_words::split(line).unwrap();
        words.split(|word| word == "|" || word == ">").filter_map(call).collect::<Vec<_>>()
    };
    lines.flat_map(calls).collect()
}

#[test]
fn every_command_has_an_example_of_itself_and_every_example_parses() {
    let mut commands = vec![(vec![], Cli::command())];
    while let Some((mut path, command)) = commands.pop() {
        path.push(command.get_name().to_owned());
        let examples = examples(&command);
        assert!(examples.iter().any(|words| words.starts_with(&path)), "{path:?} has no example");
        for words in examples {
            Cli::try_parse_from(&words).unwrap_or_else(|error| panic!("{words:?}: {error}"));
        }
        commands.extend(command.get_subcommands().map(|inner| (path.clone(), inner.clone())));
    }
}
