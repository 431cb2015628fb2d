//! Collective communication with a deadline on every wait, behind one trait.
