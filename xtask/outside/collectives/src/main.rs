//! Collectives between threads, with `headspan-comm-shm` alone.

use std::time::Duration;

use headspan_comm_shm::{Comm, Counts, Error, Op};

fn main() -> Result<(), Error> {
    let results = headspan_comm_shm::run(3, Duration::from_secs(60), |comm| {
        let (own, mut all, mut sum) = ([comm.rank() as u32 + 1], [0; 3], [0]);
        comm.all_gather(Some(&own[..]), &mut all[..], Counts::Equal)?;
        comm.all_reduce(Some(&own[..]), &mut sum[..], Op::Sum)?;
        Ok::<_, Error>((all, sum))
    });
    assert_eq!(results.into_iter().collect::<Result<Vec<_>, _>>()?, [([1, 2, 3], [6]); 3]);
    println!("all 3 ranks agree");
    Ok(())
}
