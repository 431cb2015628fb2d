//! The decoders against the `gguf` Python package.

use headspan_gguf::Encoding;

const VALUES: usize = 1024;

#[test]
fn every_type_decodes_to_the_bits_of_the_python_package() {
    for &encoding in Encoding::ALL {
        let path = format!("{}/tests/fixtures/blocks/{encoding}.bin", env!("CARGO_MANIFEST_DIR"));
        let file = std::fs::read(path).unwrap();
        let (&id, rest) = file.split_first_chunk().unwrap();
        let (blocks, expected) = rest.split_at(rest.len() - 4 * VALUES);
        assert_eq!(Encoding::from_id(u32::from_le_bytes(id)), Some(encoding));

        let mut values = [f32::NAN; VALUES];
        encoding.decode(blocks, &mut values).unwrap();
        for (index, (value, expected)) in values.iter().zip(expected.as_chunks().0).enumerate() {
            assert_eq!(&value.to_le_bytes(), expected, "value {index} of {encoding}");
        }
    }
}

#[test]
fn partial_blocks_huge_rows_and_other_types_are_refused() {
    assert_eq!(Encoding::Q4_K.row_bytes(288), None);
    assert_eq!(Encoding::F32.row_bytes(usize::MAX), None);
    assert_eq!(Encoding::from_id(16), None);
    let error = Encoding::Q4_0.decode(&[0; 17], &mut [0.0; 32]).unwrap_err();
    assert_eq!(error.to_string(), "17 bytes are not 32 values in Q4_0");
}
