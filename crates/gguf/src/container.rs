//! A model's headers, from one file or from the parts of a split one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::header::{Header, MAX_TENSORS};
use crate::input::at_most;
use crate::{Error, Fault, Metadata, TensorInfo};

/// A loader keeps every part open, and a process may often have only 1,024 files open.
const MAX_PARTS: u64 = 512;

/// What the headers of a GGUF model say. No weights are read.
#[derive(Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: BTreeMap<String, TensorInfo>,
    files: Vec<PathBuf>,
}

impl Gguf {
    /// Reads a file's header. If it is the first part of a split model, the other parts' headers
    /// are read from beside it.
    ///
    /// # Errors
    ///
    /// If a file is missing, cut off, damaged or over a limit, or a tensor's type is not supported.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::read(path, |path| {
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            Ok((file, size))
        })
    }

    /// Like [`open`](Self::open), for files that are kept anywhere. `open` is called for each file
    /// in turn, and gives its bytes and their number. Little more than the header is taken.
    pub fn read<R: Read>(
        path: impl AsRef<Path>,
        mut open: impl FnMut(&Path) -> io::Result<(R, u64)>,
    ) -> Result<Self, Error> {
        let mut read = |path: &Path| match open(path) {
            Ok((reader, size)) => Header::read(path, reader, size),
            Err(cause) => Err(Error { path: path.into(), fault: Fault::Io(cause) }),
        };
        let first = path.as_ref();
        let in_first = |fault| Error { path: first.into(), fault };
        let Header { metadata, tensors } = read(first)?;
        let part = Part::stated(&metadata)?;
        let rest = part.following(first).map_err(in_first)?;
        let mut model = Self { metadata, tensors: BTreeMap::new(), files: Vec::new() };
        model.add(first, tensors)?;
        for (path, index) in rest.into_iter().zip(1..) {
            let Header { metadata, tensors } = read(&path)?;
            let (stated, expected) = (Part::stated(&metadata)?, Part { index, ..part });
            if stated != expected {
                let fault = Fault::Split(format!("it says that it is {stated}, not {expected}"));
                return Err(Error { path, fault });
            }
            model.add(&path, tensors)?;
        }
        let actual = model.tensors.len();
        match model.metadata.integer::<usize>("split.tensors.count")? {
            Some(stated) if part.count > 1 && stated != actual => Err(in_first(Fault::Split(
                format!("its parts hold {actual} tensors, not {stated}: are they of one model?"),
            ))),
            _ => Ok(model),
        }
    }

    /// The files that a model has going by its first file's name: that one alone, or all of
    /// `NAME-00001-of-00004.gguf` to `NAME-00004-of-00004.gguf`. A later part's name gives none.
    /// A name that claims more parts than a model may have stands alone.
    pub fn part_names(name: &str) -> Vec<String> {
        match SplitName::parse(name) {
            Some(split) if split.part.index > 0 => Vec::new(),
            Some(split) if u64::from(split.part.count) <= MAX_PARTS => split.all().collect(),
            _ => vec![name.into()],
        }
    }

    /// The keys and values of the first file.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The tensors of all files, in the order of their names.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &TensorInfo> {
        self.tensors.values()
    }

    /// A tensor by its name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.get(name)
    }

    /// The model's files, of which there is at least one.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    fn add(&mut self, path: &Path, tensors: Vec<TensorInfo>) -> Result<(), Error> {
        let in_file = |fault| Error { path: path.into(), fault };
        let total = (self.tensors.len() + tensors.len()) as u64;
        at_most("tensors", total, MAX_TENSORS).map_err(in_file)?;
        for tensor in tensors {
            let tensor = TensorInfo { file: self.files.len(), ..tensor };
            if let Some(TensorInfo { name, .. }) = self.tensors.insert(tensor.name.clone(), tensor)
            {
                return Err(in_file(Fault::Damaged(format!(
                    "the tensor `{name}` is stored twice"
                ))));
            }
        }
        self.files.push(path.into());
        Ok(())
    }
}

/// A file's place in its model. The index counts from 0.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    index: u32,
    count: u32,
}

impl Part {
    fn stated(metadata: &Metadata) -> Result<Self, Error> {
        let index = metadata.integer("split.no")?.unwrap_or(0);
        // A file that was merged from parts has a count of 0.
        Ok(Self { index, count: metadata.integer("split.count")?.unwrap_or(0).max(1) })
    }

    /// The paths of the other parts, if this one, at `path`, is the first.
    fn following(self, path: &Path) -> Result<Vec<PathBuf>, Fault> {
        if at_most("parts", self.count.into(), MAX_PARTS)? == 1 {
            return Ok(Vec::new());
        }
        if self.index > 0 {
            return Err(Fault::Split(format!("it is {self}: give the first")));
        }
        let name = path.file_name().and_then(|name| SplitName::parse(name.to_str()?));
        let name = name.filter(|name| name.part == self).ok_or_else(|| {
            let end = format!("-00001-of-{:05}.gguf", self.count);
            Fault::Split(format!("it is {self}, so its name must end in {end}"))
        })?;
        Ok(name.all().skip(1).map(|name| path.with_file_name(name)).collect())
    }
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "part {} of {}", u64::from(self.index) + 1, self.count)
    }
}

/// `STEM-00001-of-00004.gguf`.
struct SplitName<'a> {
    stem: &'a str,
    part: Part,
}

impl<'a> SplitName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let number = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() == 5);
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, ordinal) = rest.rsplit_once('-')?;
        let part = Part { index: number(ordinal)?.checked_sub(1)?, count: number(count)? };
        (part.index < part.count).then_some(Self { stem, part })
    }

    fn all(&self) -> impl Iterator<Item = String> {
        let Self { stem, part: Part { count, .. } } = *self;
        (1..=count).map(move |ordinal| format!("{stem}-{ordinal:05}-of-{count:05}.gguf"))
    }
}
