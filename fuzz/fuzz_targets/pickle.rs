//! The pickle machine, and what turns its objects into tensors and values.

#![no_main]

mod exercise;

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    exercise::exercise(pytorch_record::LoadArgs::from_bytes(around_pickle(pickle)));
});

/// A torch zip of any pickle and the storages `0` to `7`. Its CRCs are off, so that none stands in
/// the fuzzer's way.
fn around_pickle(pickle: &[u8]) -> Vec<u8> {
    let mut zip = Vec::new();
    let mut directory = Vec::new();
    let storage: Vec<u8> = (0..1024u32)
        .map(|at| if at % 8 == 0 { (at / 8 % 3) as u8 } else { 0 })
        .collect();
    let storages = (0..8).map(|key| (format!("a/data/{key}"), &storage[..]));
    for (name, data) in [("a/data.pkl".to_owned(), pickle)]
        .into_iter()
        .chain(storages)
    {
        let len = (data.len() as u32).to_le_bytes();
        // From the version needed to the length of the extra field. Times and the CRC are zero.
        let shared = [
            &[20, 0][..],
            &[0; 12],
            &len,
            &len,
            &(name.len() as u16).to_le_bytes(),
            &[0; 2],
        ]
        .concat();
        directory.extend(
            [
                b"PK\x01\x02\x14\0",
                &shared[..],
                &[0; 10],
                &(zip.len() as u32).to_le_bytes(),
                name.as_bytes(),
            ]
            .concat(),
        );
        zip.extend([b"PK\x03\x04", &shared[..], name.as_bytes(), data].concat());
    }
    let (len, start) = (
        (directory.len() as u32).to_le_bytes(),
        (zip.len() as u32).to_le_bytes(),
    );
    [
        &zip[..],
        &directory,
        b"PK\x05\x06\0\0\0\0\x09\0\x09\0",
        &len,
        &start,
        &[0; 2],
    ]
    .concat()
}
