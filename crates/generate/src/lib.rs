//! Text generation: tokenizers, chat templates, sampling, streaming and hub downloads.
