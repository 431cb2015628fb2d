//! Compiled kernels on disk. A file is named by the digest of its recipe and starts with the digest
//! of its image. It appears by a rename, so ranks that compile at once need no lock.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use headspan_tensor::Result;
use sha2::{Digest, Sha256};

pub(super) fn folder() -> Option<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(caches.or_else(|| Some(env::home_dir()?.join(".cache")))?.join("headspan/kernels"))
}

pub(super) fn get_or_insert(
    folder: &Path,
    recipe: &str,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(format!("{:x}", Sha256::digest(recipe)));
    if let Some(image) = read(&path) {
        return Ok(image);
    }
    let image = compile()?;
    // A read-only home, as containers often have, costs only time.
    if let Err(error) = write(folder, &path, &image) {
        tracing::info!("cannot keep a compiled kernel in {}: {error}", folder.display());
    }
    Ok(image)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (digest, image) = bytes.split_at_checked(Sha256::output_size())?;
    (Sha256::digest(image)[..] == *digest).then(|| image.to_vec())
}

fn write(folder: &Path, path: &Path, image: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(image))?;
    file.write_all(image)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{fs, thread};

    use super::get_or_insert;

    #[test]
    fn ranks_that_race_leave_one_whole_file_and_damage_is_repaired() {
        let (folder, image) = (tempfile::tempdir().unwrap(), vec![7; 1 << 16]);
        let get = |recipe, made: &[u8]| get_or_insert(folder.path(), recipe, || Ok(made.into()));
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert_eq!(get("a", &image).unwrap(), image));
            }
        });
        let files: Vec<_> = fs::read_dir(folder.path()).unwrap().flatten().collect();
        assert_eq!(files.len(), 1);
        assert_eq!(get("a", b"unused").unwrap(), image);
        assert_eq!(get("b", b"another").unwrap(), b"another");

        for kept in [1000, 5, 0] {
            let file = fs::File::options().write(true).open(files[0].path()).unwrap();
            file.set_len(kept).unwrap();
            assert_eq!(get("a", &[kept as u8; 9]).unwrap(), [kept as u8; 9]);
        }
    }

    #[test]
    fn a_folder_that_cannot_be_written_is_no_error() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(get_or_insert(file.path(), "a", || Ok(vec![1])).unwrap(), [1]);
    }
}
