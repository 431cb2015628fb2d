//! Qwen3 and Llama: configuration, checkpoints and one forward pass for any device and rank count.
