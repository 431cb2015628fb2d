//! Causal attention on a sequence that no rank holds whole. On threads, or under MPI:
//!
//! ```sh
//! cargo run --release -p headspan-launch --example ring_attention -- 3
//! cargo build --release -p headspan-launch --example ring_attention --features mpi
//! mpirun -np 3 target/release/examples/ring_attention
//! ```

use std::error::Error;

use headspan_attention::{Heads, Layout, Mask, Operand, Output, Problem};
use headspan_attention_cpu::CpuAttention;
use headspan_comm::{Comm, Op};
use headspan_launch::{LaunchOptions, Rank, Ranks};
use headspan_parallel::{Call, Split, SplitAttention, Strategy};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TOKENS: usize = 1000;
const HEADS: usize = 4;
const DIM: usize = 64;

fn main() -> Result<()> {
    let mut options = LaunchOptions::default();
    options.ranks = std::env::args().nth(1).map(|ranks| ranks.parse()).transpose()?;
    if let Some((ranks, error)) = Ranks::run(&options, attend)? {
        println!("{TOKENS} tokens on {ranks} ranks: the largest error is {error:.1e}");
        assert!(error < 1e-5);
    }
    Ok(())
}

/// Any `Attention` and any `Comm` would do in place of these.
fn attend(Rank { comm, cpu, .. }: Rank) -> Result<(usize, f32)> {
    let problem =
        Problem::new(Heads::new(HEADS, HEADS, DIM), [(TOKENS, TOKENS)]).with_mask(Mask::causal());
    let split = Split::new(Strategy::Sequence);
    let mut attention = SplitAttention::new(CpuAttention::new(cpu), &comm, &problem, &split)?;

    // Each rank makes only its own tokens. With equal scores, and values that rise with the
    // position, each result is the mean of the values so far: half of the token's own.
    let own = attention.shard().sequences[0].keys;
    let value = |index| own.at(index / (HEADS * DIM)) as f32 / TOKENS as f32;
    let v: Vec<f32> = (0..own.len() * HEADS * DIM).map(value).collect();
    let (zeros, mut result) = (vec![0.0_f32; v.len()], vec![0.0; v.len()]);

    let [q, k, v_operand] =
        [&zeros, &zeros, &v].map(|values| Operand::new(&values[..], Layout::packed(HEADS, DIM)));
    attention.attend_sharded(Call::<_, f32, f32> {
        q,
        k,
        v: v_operand,
        out: Output::new(&mut result[..]),
    })?;

    let errors = result.iter().zip(&v).map(|(result, value)| (result - value / 2.0).abs());
    let mut error = [errors.max_by(f32::total_cmp).unwrap_or(0.0)];
    comm.all_reduce(None, &mut error[..], Op::Max)?;
    Ok((comm.size(), error[0]))
}
