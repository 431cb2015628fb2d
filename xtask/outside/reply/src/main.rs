//! Continues a text on two ranks, with `headspan-engine` alone: `outside-reply MODEL TEXT TOKENS`.

use std::error::Error;

use headspan_engine::text::{Options, Prompt};
use headspan_engine::{Engine, EngineOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, model, text, tokens] = &arguments[..] else { Err("give MODEL TEXT TOKENS")? };

    let mut options = EngineOptions::default();
    options.launch.ranks = Some(2);
    let Some(mut engine) = Engine::load(model, &options)? else { return Ok(()) };

    let mut options = Options::default();
    (options.max_tokens, options.sampling.temperature) = (Some(tokens.parse()?), Some(0.0));
    for piece in engine.generate(&[Prompt::Raw(text.clone())], &options)?.text() {
        print!("{}", piece?);
    }
    Ok(engine.close()?)
}
