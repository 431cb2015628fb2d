//! Transformer operations behind one trait, and their CPU kernels over packed weights.
