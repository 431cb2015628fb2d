//! Headers, whole and damaged, written here byte by byte.

use std::io;

use headspan_gguf::{Error, Fault, Gguf};
use proptest::prelude::*;

const F32: u32 = 0;
const Q8_0: u32 = 8;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn key(name: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&string(name), &kind.to_le_bytes()[..], value].concat()
}

fn array(name: &str, kind: u32, count: u64, elements: &[u8]) -> Vec<u8> {
    key(name, 9, &[&kind.to_le_bytes()[..], &count.to_le_bytes(), elements].concat())
}

/// The sizes are in the file's order, innermost first.
fn tensor(name: &str, sizes: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let mut record = string(name);
    record.extend((sizes.len() as u32).to_le_bytes());
    record.extend(sizes.iter().flat_map(|size| size.to_le_bytes()));
    [&record, &kind.to_le_bytes()[..], &offset.to_le_bytes()].concat()
}

fn start(version: u32, tensors: u64, keys: u64) -> Vec<u8> {
    [&b"GGUF"[..], &version.to_le_bytes(), &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
}

fn file(keys: &[Vec<u8>], tensors: &[Vec<u8>], data_bytes: usize) -> Vec<u8> {
    let start = start(3, tensors.len() as u64, keys.len() as u64);
    let mut bytes = [start, keys.concat(), tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32) + data_bytes, 0);
    bytes
}

fn sample() -> Vec<u8> {
    let keys = [
        key("name", 8, &string("café")),
        key("small", 1, &[0xfe]),
        key("large", 10, &(1_u64 << 40).to_le_bytes()),
        key("half", 6, &0.5_f32.to_le_bytes()),
        key("yes", 7, &[1]),
        array("tokens", 8, 3, &["a", "", "bc"].map(string).concat()),
        array("kinds", 5, 2, &[1, -3].map(i32::to_le_bytes).concat()),
    ];
    file(&keys, &[tensor("norm", &[8], F32, 0), tensor("matrix", &[64, 3], Q8_0, 32)], 32 + 204)
}

fn read(bytes: &[u8]) -> Result<Gguf, Error> {
    Gguf::read("m.gguf", |_| Ok((bytes, bytes.len() as u64)))
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

#[test]
fn keys_and_tensors_read_as_written() -> Result<(), Error> {
    let bytes = sample();
    let model = read(&bytes)?;
    let keys = model.metadata();
    assert_eq!(keys.string("name")?, Some("café"));
    assert_eq!((keys.integer("small")?, keys.integer("large")?), (Some(-2), Some(1_u64 << 40)));
    assert_eq!((keys.float("half")?, keys.float("small")?), (Some(0.5), Some(-2.0)));
    assert_eq!((keys.flag("yes")?, keys.flag("absent")?), (Some(true), None));
    assert_eq!(keys.strings("tokens")?, Some(vec!["a", "", "bc"]));
    assert_eq!(keys.integers("kinds")?, Some(vec![1, -3]));
    assert_refused(keys.integer::<u32>("large"), "m.gguf: `large` must be one whole number");
    assert_refused(keys.integer::<i32>("kinds"), "`kinds` must be one whole number");
    assert_refused(keys.integers::<i32>("tokens"), "`tokens` must be a list of whole numbers");
    assert_refused(keys.string("half"), "`half` must be text");
    let matrix = model.tensor("matrix").unwrap();
    assert_eq!((&matrix.shape[..], matrix.encoding.to_string()), (&[3, 64][..], "Q8_0".into()));
    assert_eq!((matrix.offset, matrix.bytes), (bytes.len() as u64 - 204, 204));
    Ok(())
}

#[test]
fn the_data_starts_at_the_alignment_that_the_file_states() {
    let aligned = |to: u32| {
        let keys = [key("general.alignment", 4, &to.to_le_bytes())];
        read(&file(&keys, &[tensor("a", &[1], F32, 0)], 512))
    };
    assert_eq!(aligned(256).unwrap().tensor("a").unwrap().offset, 256);
    assert_refused(aligned(0), "its alignment, 0,");
}

#[test]
fn what_is_wrong_is_named() {
    let (whole, flag) = (sample(), key("a", 7, &[1]));
    let one = |sizes: &[u64], kind, offset| file(&[], &[tensor("a", sizes, kind, offset)], 64);
    let two =
        |name, offset| file(&[], &[tensor("a", &[9], F32, 0), tensor(name, &[1], F32, offset)], 99);
    for (bytes, cause) in [
        (whole[..whole.len() - 203].to_vec(), "before the end of the tensor `matrix`"),
        (whole[..whole.len() - 1].to_vec(), "before the end of the tensor `matrix`"),
        (whole[..50].to_vec(), "cut off at 50 bytes, before the end of its header"),
        (b"<!DOCTYPE html>".to_vec(), "not a GGUF file"),
        (start(1, 0, 0), "GGUF version 1 is not supported"),
        (start(3 << 24, 0, 0), "big-endian GGUF is not supported"),
        (
            one(&[1 << 32, 1 << 32], F32, 0),
            "`a` has the shape [4294967296, 4294967296], whose size overflows",
        ),
        (one(&[1 << 63, 2, 0], F32, 0), "whose size overflows"),
        (one(&[1; 5], F32, 0), "5 dimensions in a tensor, over the limit of 4"),
        (one(&[33], Q8_0, 0), "rows of 33, which are not whole blocks of Q8_0"),
        (one(&[256], 17, 0), "`a` is IQ2_XS, which is not supported (only F32"),
        (one(&[256], 144, 0), "`a` is of type 144"),
        (one(&[1], F32, 4), "not aligned"),
        (one(&[8], F32, u64::MAX - 31), "before the end of the tensor `a`"),
        (two("b", 32), "`b` overlaps another"),
        (two("a", 64), "the tensor `a` is stored twice"),
        (file(&[flag.clone(), flag], &[], 0), "the key `a` is stored twice"),
        (file(&[array("a", 9, 1, &[])], &[], 0), "`a` is an array of arrays"),
        (file(&[key("\x1b[2J", 7, &[1])], &[], 0), "the name at byte 24 is not text"),
    ] {
        assert_refused(read(&bytes), cause);
    }
}

/// The file claims a terabyte, and reading past its first bytes would give another error.
#[test]
fn huge_claims_are_refused_before_they_are_read() {
    let with_key = |key: Vec<u8>| [start(3, 0, 1), key].concat();
    for (bytes, cause) in [
        (start(3, u64::MAX, 0), "tensors, over the limit of 65536"),
        (start(3, 0, 1 << 40), "keys, over the limit of 65536"),
        (with_key((1_u64 << 30).to_le_bytes().into()), "bytes in a name, over the limit of 65535"),
        (with_key(key("a", 8, &(1_u64 << 39).to_le_bytes())), "header, over the limit of 67108864"),
        (with_key(array("a", 8, 1 << 24, &[])), "header, over the limit of 67108864"),
        (with_key(array("a", 12, u64::MAX, &[])), "header, over the limit of 67108864"),
    ] {
        assert_refused(Gguf::read("m.gguf", |_| Ok((&bytes[..], 1 << 40))), cause);
    }
}

fn part(index: u16, count: u16, tensors: &[&str]) -> Vec<u8> {
    let keys = [
        key("split.no", 2, &index.to_le_bytes()),
        key("split.count", 2, &count.to_le_bytes()),
        key("split.tensors.count", 5, &2_i32.to_le_bytes()),
    ];
    let tensors = tensors.iter().zip(0..).map(|(name, at)| tensor(name, &[8], F32, 32 * at));
    file(&keys, &tensors.collect::<Vec<_>>(), 64)
}

fn read_parts(first: &str, parts: &[Vec<u8>]) -> Result<Gguf, Error> {
    let mut parts = parts.iter();
    Gguf::read(first, |_| {
        let part = parts.next().ok_or(io::ErrorKind::NotFound)?;
        Ok((&part[..], part.len() as u64))
    })
}

#[test]
fn a_split_model_is_read_from_all_its_parts() {
    let name = "folder/m-1.5-00001-of-00003.gguf";
    let (first, second) = (|| part(0, 3, &[]), || part(1, 3, &["b"]));
    let model = read_parts(name, &[first(), second(), part(2, 3, &["a"])]).unwrap();
    assert_eq!(model.tensors().map(|tensor| tensor.file).collect::<Vec<_>>(), [2, 1]);
    assert_eq!(model.files()[2].to_str(), Some("folder/m-1.5-00003-of-00003.gguf"));
    assert!(model.files().iter().map(|path| path.to_str().unwrap()).eq(Gguf::part_names(name)));
    assert!(Gguf::part_names("m-00002-of-00003.gguf").is_empty());
    assert_eq!(Gguf::part_names("m-00001-of-00512.gguf").len(), 512);
    assert_eq!(Gguf::part_names("m-00001-of-00513.gguf"), ["m-00001-of-00513.gguf"]);
    assert_eq!(read_parts(name, &[part(0, 0, &["a"])]).unwrap().files().len(), 1);

    for (parts, cause) in [
        (vec![first(), second()], "m-1.5-00003-of-00003.gguf: entity not found"),
        (vec![first(), second(), second()], "it says that it is part 2 of 3, not part 3 of 3"),
        (vec![first(), second(), part(2, 3, &[])], "its parts hold 1 tensors, not 2"),
        (vec![first(), second(), part(2, 3, &["b"])], "`b` is stored twice"),
        (vec![second()], "it is part 2 of 3: give the first"),
        (vec![part(0, 4, &[])], "its name must end in -00001-of-00004.gguf"),
        (vec![part(0, 513, &[])], "513 parts, over the limit of 512"),
    ] {
        assert_refused(read_parts(name, &parts), cause);
    }
}

/// Values that are likely to overflow, in the widths of the header's fields.
fn garbage() -> impl Strategy<Value = Vec<u8>> {
    let power =
        (0..64_u32, -1..=1_i64).prop_map(|(bit, off)| (1_u64 << bit).wrapping_add_signed(off));
    let number = prop_oneof![power, Just(u64::MAX), 0..40_u64, any::<u64>()];
    let width = prop::sample::select(&[1, 4, 8][..]);
    (number, width).prop_map(|(number, width): (u64, usize)| number.to_le_bytes()[..width].into())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_garbled_file_is_refused_or_has_its_tensors_inside(
        edits in prop::collection::vec((any::<prop::sample::Index>(), garbage()), 1..4),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
    ) {
        let mut bytes = sample();
        for (at, garbage) in edits {
            let at = at.index(bytes.len() - 236);
            bytes[at..at + garbage.len()].copy_from_slice(&garbage);
        }
        bytes.truncate(cut.map_or(usize::MAX, |at| at.index(bytes.len())));
        match read(&bytes) {
            Err(error) => prop_assert!(!matches!(error.fault, Fault::Io(_)), "read past the end"),
            Ok(model) => {
                prop_assert!(model.tensors().all(|t| t.offset + t.bytes <= bytes.len() as u64));
                let keys = model.metadata();
                for key in keys.keys() {
                    let _ = (keys.string(key), keys.float(key), keys.flag(key));
                    let _ = (keys.strings(key), keys.integers::<i64>(key));
                    prop_assert!(!matches!(keys.integer::<i64>(key), Ok(None)));
                }
            }
        }
    }
}
