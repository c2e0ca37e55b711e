#![no_main]

// SAFETY: libFuzzer's other thread only reads the process's size.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| unsafe { hawser_fuzz::parsers::run(bytes) });
