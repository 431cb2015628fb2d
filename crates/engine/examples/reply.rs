//! Loads a model and streams a reply.

use headspan_engine::{Engine, EngineOptions};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    // Under `mpirun`, every rank but the first serves that one, and then gets `None`.
    let Some(mut engine) = Engine::load(model, &EngineOptions::default())? else { return Ok(()) };
    for piece in engine.generate(&["Why is the sky blue?".into()], &Default::default())?.text() {
        print!("{}", piece?);
    }
    Ok(())
}
