//! `serve`, and the commands that share its requests, run as a user runs them, on the loopback address.

mod batch;
mod clients;
mod fuzz;
mod guards;
mod operations;
mod replies;
mod support;
