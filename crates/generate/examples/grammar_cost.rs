//! Times what a JSON schema adds to each token of a reply, on a model that takes no time itself.
//!
//! `cargo run --release -p headspan-generate --example grammar_cost -- FOLDER`, where the folder
//! has a model's tokenizer. Compare the result with a decoding step of `headspan bench model`.

use std::time::Duration;

use headspan_generate::{
    Candidate, Error, Feed, Format, Generator, Input, Limits, Model, Options, Output, Prompt,
    TextFiles, Values, Want, Wanted,
};
use serde_json::json;

const REPLIES: u64 = 20;

/// Always gives the same logits.
struct Constant(Vec<f32>);

impl Model for Constant {
    type Error = Error;

    fn limits(&self) -> Limits {
        Limits { vocabulary: self.0.len(), context: 100, sequences: 1 }
    }

    fn run(&mut self, inputs: &[Input], deliver: &mut dyn FnMut(Output)) -> Result<(), Error> {
        for (index, input) in inputs.iter().enumerate() {
            // An engine copies the logits too.
            let values = match input.want {
                Want::Top { .. } => Values::Top(vec![Candidate { id: 100, logit: 0.0 }].into()),
                _ => Values::Logits(self.0.clone().into()),
            };
            deliver(Output::new(index, input.tokens.len() - 1, values));
        }
        Ok(())
    }

    fn feed(&mut self, _: &[Feed], _: Wanted) -> Result<Vec<Vec<Candidate>>, Error> {
        unreachable!("`run` does not call this")
    }

    fn truncate(&mut self, _: usize, _: usize) -> Result<(), Error> {
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let files = TextFiles::read(std::env::args().nth(1).ok_or("give a model's folder")?)?;
    let ids = 0..files.tokenizer()?.vocabulary() as u32;
    let logits = ids.map(|id| id.wrapping_mul(0x9e37_79b9) as f32 / 1e9).collect();
    let mut generator = Generator::new(Constant(logits), files);
    let schema = json!({"type": "object", "additionalProperties": false,
        "required": ["label", "score", "reason"],
        "properties": {"label": {"enum": ["positive", "neutral", "negative"]},
            "score": {"type": "integer", "minimum": 1, "maximum": 5}, "reason": {"type": "string"}}});

    for (name, format) in [("free", None), ("schema", Some(Format::JsonSchema(schema)))] {
        let (mut options, mut time, mut steps) = (Options::default(), Duration::ZERO, 0);
        (options.format, options.sampling.top_k) = (format, Some(20));
        for seed in 0..REPLIES {
            options.seed = Some(seed);
            for reply in generator.generate(&[Prompt::Tokens(vec![1])], &options)?.replies()? {
                (time, steps) = (time + reply.decode_time, steps + reply.tokens.len() as u32 - 1);
            }
        }
        println!("{name}: {:.0?} a token, over {steps}", time / steps);
    }
    Ok(())
}
