//! From a host communicator to NCCL.
//!
//! A rank that has entered NCCL's initialisation waits there for all the others. So the ranks first
//! tell each other, over the host, how each step went, and either all go on or all give the same
//! error.

use std::ffi::OsStr;
use std::hash::{DefaultHasher, Hash, Hasher};

use headspan_comm::{Comm, Counts};
use headspan_cuda::Cuda;

use crate::library::{Api, SUCCESS, UniqueId};
use crate::{StartError, Version};

/// The bytes in which a rank tells how a step went. A longer reason is cut.
const REPORT_BYTES: usize = 512;

/// A status byte, and then the step's result or the reason for its failure, padded with zeros.
type Report = [u8; REPORT_BYTES];

fn encode(outcome: Result<&[u8], &str>) -> Report {
    let mut report = [0; REPORT_BYTES];
    report[0] = outcome.is_ok().into();
    let bytes = outcome.unwrap_or_else(str::as_bytes);
    report[1..].iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    report
}

fn decode<const N: usize>(report: &Report) -> Result<[u8; N], String> {
    match report {
        [0, reason @ ..] => Err(String::from_utf8_lossy(reason).trim_end_matches('\0').into()),
        [_, result @ ..] => Ok(std::array::from_fn(|index| result[index])),
    }
}

/// Gives every rank all the ranks' results, or the same error from `blame` if any failed.
fn pool<const N: usize>(
    host: &impl Comm,
    own: Result<&[u8], &str>,
    blame: fn(Option<usize>, String) -> StartError,
) -> Result<Vec<[u8; N]>, StartError> {
    let mut reports = vec![[0; REPORT_BYTES]; host.size()];
    host.all_gather(Some(&encode(own)[..]), reports.as_flattened_mut(), Counts::Equal)?;
    host.wait()?;
    let all_alike = reports.iter().all(|report| *report == reports[0]);
    let result = |(rank, report)| {
        decode(report).map_err(|reason| blame((!all_alike).then_some(rank), reason))
    };
    reports.iter().enumerate().map(result).collect()
}

/// Opens each rank's GPU, chosen by its local rank. Every rank of `host` calls this.
///
/// The ranks of a node take the visible GPUs in turn. So a rank that its launcher shows only one
/// takes that one, and ranks that outnumber the GPUs share them.
pub fn open_gpu(host: &impl Comm) -> Result<Cuda, StartError> {
    open_with(host, Cuda::count(), Cuda::new)
}

pub(crate) fn open_with<G>(
    host: &impl Comm,
    visible: headspan_tensor::Result<usize>,
    open: impl FnOnce(usize) -> headspan_tensor::Result<G>,
) -> Result<G, StartError> {
    let blame = |rank, reason| StartError::NoGpu { rank, reason };
    let gpu = visible.and_then(|visible| open(host.local_rank() % visible.max(1)));
    let gpu = gpu.map_err(|error| error.to_string());
    pool::<0>(host, gpu.as_ref().map(|_| &[][..]).map_err(String::as_str), blame)?;
    gpu.map_err(|reason| blame(None, reason))
}

/// Agrees that every rank has one version of NCCL, and a GPU that NCCL will take for its own.
pub(crate) fn agree_to_start(
    host: &impl Comm,
    api: Result<&'static Api, String>,
    uuid: [u8; 16],
    host_id: Option<&OsStr>,
) -> Result<&'static Api, StartError> {
    let blame = |rank, reason| StartError::NoLibrary { rank, reason };
    let mut host_hash = DefaultHasher::new();
    host_id.hash(&mut host_hash);
    let own = api.as_ref().map(|api| {
        [&api.version().0.to_le_bytes()[..], &uuid, &host_hash.finish().to_le_bytes()].concat()
    });
    let all =
        pool::<{ 4 + 16 + 8 }>(host, own.as_deref().map_err(|reason| reason.as_str()), blame)?;

    let version =
        |rank: usize| Version(i32::from_le_bytes(std::array::from_fn(|at| all[rank][at])));
    if let Some(rank) = (1..all.len()).find(|&rank| version(rank) != version(0)) {
        return Err(StartError::Versions { first: version(0), rank, other: version(rank) });
    }
    for (second, seat) in all.iter().enumerate() {
        if let Some(first) = all[..second].iter().position(|other| other == seat) {
            return Err(StartError::SharedGpu { first, second });
        }
    }
    api.map_err(|reason| blame(None, reason))
}

/// Broadcasts rank 0's new unique id, or why it has none.
pub(crate) fn share_id(host: &impl Comm, api: &Api) -> Result<UniqueId, StartError> {
    let mut report = [0; REPORT_BYTES];
    if host.rank() == 0 {
        let mut id = UniqueId([0; _]);
        // SAFETY: it writes one id.
        report = match unsafe { (api.unique_id)(&mut id) } {
            SUCCESS => encode(Ok(&id.0)),
            status => encode(Err(&api.describe(status))),
        };
    }
    host.broadcast(&mut report[..], 0)?;
    // A broadcast's root may return before the others have joined it.
    host.barrier()?;
    decode(&report).map(UniqueId).map_err(|reason| StartError::NoId { reason })
}
