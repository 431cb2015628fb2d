//! Stops a build for a system that the command cannot run on, with one line in place of many errors.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var_os("CARGO_CFG_UNIX").is_none() {
        println!("cargo::error=the headspan command needs a Unix: on Windows, build it in WSL");
    }
}
