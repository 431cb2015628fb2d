//! The crate against a scripted model, recorded templates and a small hub on the loopback address.

mod generation;
#[cfg(feature = "hub")]
mod hub;
mod scripted;
mod template;

#[track_caller]
fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}
