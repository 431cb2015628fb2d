//! Collectives over MPI, with a deadline on every wait.
