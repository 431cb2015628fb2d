//! Files that change while they are open. The crates that read models test the other refusals.

use std::fs::{self, File};
use std::io::Read;
use std::time::SystemTime;

use headspan_files::{Error, InputFile};
use tempfile::TempDir;

/// A file that was written long ago, so that even a coarse clock tells the next write apart.
fn old_file() -> (TempDir, InputFile) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights");
    fs::write(&path, "first").unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    (folder, InputFile::open(path).unwrap())
}

#[test]
fn a_file_that_is_overwritten_is_an_error() {
    for content in ["other", "", "longer than it was"] {
        let (_folder, file) = old_file();
        fs::write(file.path(), content).unwrap();
        assert!(matches!(file.read_at(1, &mut [0; 2]), Err(Error::Changed)), "{content}");
        assert!(file.reader().read_to_end(&mut Vec::new()).is_err(), "{content}");
    }
}

#[test]
fn a_file_whose_name_goes_to_another_still_reads_as_it_was() {
    let (folder, file) = old_file();
    fs::write(folder.path().join("new"), "other").unwrap();
    fs::rename(folder.path().join("new"), file.path()).unwrap();
    assert_eq!(file.text(5).unwrap(), "first");
}
