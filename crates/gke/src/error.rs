/// Why a request was refused. Faults in a manifest or a log are results, not errors.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option has a value that Google Cloud, Kubernetes or `mpirun` would refuse or misread.
    #[error("invalid {option} {}: {rule}", shown(value))]
    #[non_exhaustive]
    Invalid {
        /// The option, in words.
        option: &'static str,
        /// What was given.
        value: String,
        /// The rule that it breaks.
        rule: String,
    },
}

impl Error {
    /// Fails with [`Error::Invalid`] unless the rule `holds`.
    pub(crate) fn require(
        holds: bool,
        option: &'static str,
        value: &str,
        rule: &str,
    ) -> Result<()> {
        if holds { Ok(()) } else { Err(Self::invalid(option, value, rule)) }
    }

    pub(crate) fn invalid(option: &'static str, value: &str, rule: &str) -> Self {
        Self::Invalid { option, value: value.to_owned(), rule: rule.to_owned() }
    }
}

/// The result of a request.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Foreign text as it appears in a message: in backquotes, on one line, and of bounded length.
pub(crate) fn shown(text: &str) -> String {
    format!("`{}`", one_line(text))
}

pub(crate) fn one_line(text: &str) -> String {
    const LONGEST: usize = 120;
    let mut line = String::new();
    for (index, c) in text.chars().enumerate() {
        if index == LONGEST {
            return line + "...";
        }
        if c.is_control() { line.extend(c.escape_default()) } else { line.push(c) }
    }
    line
}
