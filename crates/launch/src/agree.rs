use std::collections::BTreeMap;

use headspan_comm::{Comm, Counts};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::LaunchError;

/// Gives every rank each rank's `text`, in rank order.
pub fn all_gather_text(comm: &impl Comm, text: &str) -> headspan_comm::Result<Vec<String>> {
    let mut lengths = vec![0; comm.size()];
    comm.all_gather(Some(&[text.len() as u64][..]), &mut lengths[..], Counts::Equal)?;
    let lengths: Vec<usize> = lengths.into_iter().map(|len| len as usize).collect();
    let mut bytes = vec![0; lengths.iter().sum()];
    comm.all_gather(Some(text.as_bytes()), &mut bytes[..], Counts::PerRank(&lengths))?;
    let mut rest = &bytes[..];
    let texts = lengths.into_iter().filter_map(|len| rest.split_off(..len));
    Ok(texts.map(|text| String::from_utf8_lossy(text).into_owned()).collect())
}

/// Gives every rank each rank's `value`, in rank order.
pub fn all_gather_values<T: Serialize + DeserializeOwned>(
    comm: &impl Comm,
    value: &T,
) -> headspan_comm::Result<Vec<T>> {
    let garbled = |error: serde_json::Error| headspan_comm::Error::Transport {
        operation: "comparing the ranks",
        reason: format!("they are not running the same command ({error})"),
    };
    let texts = all_gather_text(comm, &serde_json::to_string(value).map_err(garbled)?)?;
    texts.iter().map(|text| serde_json::from_str(text).map_err(garbled)).collect()
}

/// Fails on every rank, naming what differs, unless all give the same `facts`.
///
/// A fact is a name that fits "the ranks disagree on …", such as `the model` or `--seed`, and a
/// value. The version and the launch options have been compared before a job starts.
pub fn agree(comm: &impl Comm, facts: &[(&str, String)]) -> Result<(), LaunchError> {
    let facts: Vec<_> =
        facts.iter().map(|(name, value)| (name.to_string(), value.clone())).collect();
    let all = all_gather_values(comm, &facts)?;
    for (rank, facts) in all.iter().enumerate().filter(|(_, facts)| **facts != all[0]) {
        let [first, other] = [&all[0], facts].map(|facts| BTreeMap::from_iter(facts.clone()));
        let mut names = all[0].iter().chain(facts).map(|(name, _)| name);
        if let Some(what) = names.find(|&name| first.get(name) != other.get(name)) {
            let [first, other] =
                [first, other].map(|mut facts| facts.remove(what).unwrap_or("none".into()));
            return Err(LaunchError::Disagreement { what: what.clone(), first, rank, other });
        }
    }
    Ok(())
}
