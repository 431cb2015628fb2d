use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// How attention is computed. All three are exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// The flash kernel, whose scratch does not grow with the input.
    #[default]
    OnlineSoftmax,
    /// Three passes over the scores, in blocks of rows.
    Standard,
    /// The plain reference, which sums in f64 on one thread.
    Serial,
}

impl Algorithm {
    /// Every algorithm, the default first.
    pub const ALL: &[Self] = &[Self::OnlineSoftmax, Self::Standard, Self::Serial];

    /// Its name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::OnlineSoftmax => "online_softmax",
            Self::Standard => "standard",
            Self::Serial => "serial",
        }
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Algorithm {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.iter().find(|algorithm| algorithm.name() == name);
        known.copied().ok_or_else(|| Error::UnknownAlgorithm(name.to_owned()))
    }
}
