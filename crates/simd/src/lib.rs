//! Instruction-set tokens, a vector trait and matrix micro-kernels, chosen at run time.
