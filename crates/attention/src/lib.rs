//! The exact-attention contract: problems, masks, partial results and a serial reference.
