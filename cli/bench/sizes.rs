//! A list of message sizes, as people type it.

use std::fmt;
use std::str::FromStr;

const LONGEST: usize = 1 << 30;

#[derive(Clone, Debug, PartialEq)]
pub struct Sizes(pub Vec<usize>);

impl FromStr for Sizes {
    type Err = String;

    fn from_str(list: &str) -> Result<Self, String> {
        let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
        let parse = |item| bytes(item).ok_or_else(|| format!("`{item}` is not a size from 0 to 1g, such as 8 or 64k"));
        let sizes: Vec<_> = items.map(parse).collect::<Result<_, _>>()?;
        if sizes.is_empty() { Err("give at least one size".into()) } else { Ok(Self(sizes)) }
    }
}

fn bytes(item: &str) -> Option<usize> {
    let (number, unit) = item.split_at(item.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(item.len()));
    let scale = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        _ => return None,
    };
    number.parse::<usize>().ok()?.checked_mul(scale).filter(|&bytes| bytes <= LONGEST)
}

impl fmt::Display for Sizes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_spaces_and_empty_items_are_forgiven() {
        assert_eq!(" 0, 8,,4K,1 MiB,".parse(), Ok(Sizes(vec![0, 8, 4096, 1 << 20])));
    }

    #[test]
    fn a_bad_size_is_named() {
        for size in ["-1", "k", "1.5k", "2g", "99999999999999999999", "18014398509481984k"] {
            assert!(format!("8,{size}").parse::<Sizes>().unwrap_err().contains(size));
        }
        assert!(" , ".parse::<Sizes>().is_err());
    }
}
