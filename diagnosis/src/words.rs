//! Quantities and foreign text, as people read them.

/// Such as `1,204`.
pub fn number(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", number(value / 1000), value % 1000) }
}

/// Such as `3 ranks`.
pub fn count(value: usize, noun: &str) -> String {
    let ending = match value {
        1 => "",
        _ if noun.ends_with('s') => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", number(value as u64))
}

/// Such as `0.25 s`, `12 s` or `4 min`.
pub fn duration(seconds: f64) -> String {
    match seconds as u64 {
        0 => format!("{seconds:.2} s"),
        whole @ 1..120 => format!("{whole} s"),
        whole @ 120..7200 => format!("{} min", whole / 60),
        whole => format!("{} h {} min", whole / 3600, whole / 60 % 60),
    }
}

/// Such as `512 B` or `1.5 MiB`.
pub fn bytes(value: u64) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let unit = value.max(1).ilog2() / 10;
    let scaled = format!("{:.1}", value as f64 / (1u64 << (10 * unit)) as f64);
    format!("{} {}", scaled.trim_end_matches(".0"), UNITS[unit as usize])
}

/// Text without the characters that would command a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "?")
}

/// With its first letter in upper case.
pub(crate) fn capitalized(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}
