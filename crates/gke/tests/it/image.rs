//! The image's build context.

use std::fs;
use std::path::Path;
use std::process::Command;

#[test]
fn the_build_context_holds_the_whole_workspace() {
    let (root, context) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), tempfile::tempdir());
    let context = context.unwrap();
    let rules = include_str!("../../Dockerfile.dockerignore").lines();
    for path in rules.filter_map(|rule| rule.strip_prefix('!')) {
        let link = context.path().join(path);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(root.join(path).canonicalize().unwrap(), link).unwrap();
    }
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--format-version=1", "--no-deps", "--offline"])
        .current_dir(&context)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
