//! How an environment variable is read into a settings type, and shown again.

use std::ffi::OsString;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The value that leaves the choice to Hawser.
pub(super) const AUTO: &str = "auto";

/// Finds a variable by name: in the process's environment, or in a test's.
pub type Lookup<'a> = &'a dyn Fn(&str) -> Option<OsString>;

/// Stores a value in the settings `S`. The error says what to give instead.
pub type Setter<S> = fn(&mut S, Value<'_>) -> Result<(), String>;

/// One variable of the settings `S`.
pub struct Variable<S> {
    /// Its name.
    pub name: &'static str,
    /// What it does, in one line.
    pub about: &'static str,
    /// Stores its value.
    pub set: Setter<S>,
    /// The value in force, in a form that `set` accepts.
    pub show: fn(&S) -> String,
}

/// A setting has a value that makes no sense.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?}: {problem}")]
pub struct SettingsError {
    pub(super) name: &'static str,
    pub(super) value: String,
    pub(super) problem: String,
}

/// One setting, as `hawser info` lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SettingInfo {
    /// The variable.
    pub name: &'static str,
    /// The value in force.
    pub value: String,
    /// The value when the variable is unset or blank.
    pub default: String,
    /// What it does.
    pub about: &'static str,
}

impl<S: Default> Variable<S> {
    /// Stores the variable's value in `settings`, unless it is unset or blank.
    pub fn read(&self, settings: &mut S, lookup: Lookup<'_>) -> Result<(), SettingsError> {
        read(self.name, self.set, settings, lookup)
    }

    /// The variable, with its value in `settings`.
    pub fn describe(&self, settings: &S) -> SettingInfo {
        SettingInfo {
            name: self.name,
            value: (self.show)(settings),
            default: (self.show)(&S::default()),
            about: self.about,
        }
    }
}

pub(super) fn read<S>(
    name: &'static str,
    set: Setter<S>,
    settings: &mut S,
    lookup: Lookup<'_>,
) -> Result<(), SettingsError> {
    let value = lookup(name).unwrap_or_default().to_string_lossy().into_owned();
    if value.trim().is_empty() {
        return Ok(());
    }
    set(settings, Value(&value)).map_err(|problem| SettingsError { name, value, problem })
}

/// A variable's text. Its parsers ignore case, spaces and empty items, and give `None` for `auto`.
#[derive(Clone, Copy)]
pub struct Value<'a>(pub(super) &'a str);

impl<'a> Value<'a> {
    /// The text as it was given, for a path or a key.
    pub fn verbatim(self) -> &'a str {
        self.0
    }

    /// The comma-separated items, in lower case.
    pub fn items(self) -> Vec<String> {
        self.0.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_lowercase).collect()
    }

    /// The only item.
    pub fn word(self) -> Result<Option<String>, String> {
        let mut items = self.items();
        if items.len() > 1 {
            return Err("give one value".into());
        }
        Ok(items.pop().filter(|item| item != AUTO))
    }

    /// A decimal number, or a hexadecimal one after `0x`.
    pub fn number<T>(self, range: RangeInclusive<T>) -> Result<Option<T>, String>
    where
        T: TryFrom<u32> + PartialOrd + Display,
    {
        let Some(text) = self.word()? else { return Ok(None) };
        let parsed = match text.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => text.parse(),
        };
        match parsed.ok().and_then(|number| T::try_from(number).ok()) {
            Some(number) if range.contains(&number) => Ok(Some(number)),
            _ => Err(format!("{text:?} is not a number from {} to {}", range.start(), range.end())),
        }
    }

    /// A whole number of seconds.
    pub fn seconds(self, range: RangeInclusive<u64>) -> Result<Option<Duration>, String> {
        match self.number(range.clone()) {
            Ok(seconds) => Ok(seconds.map(Duration::from_secs)),
            Err(_) => Err(format!("give whole seconds, from {} to {}", range.start(), range.end())),
        }
    }

    /// On or off, in any of the usual spellings.
    pub fn switch(self) -> Result<Option<bool>, String> {
        match self.word()?.as_deref() {
            None => Ok(None),
            Some("on" | "yes" | "true" | "1") => Ok(Some(true)),
            Some("off" | "no" | "false" | "0") => Ok(Some(false)),
            Some(_) => Err("use on or off".into()),
        }
    }
}

/// Shows a value that may be left to Hawser.
pub fn or_auto(value: Option<impl Display>) -> String {
    value.map_or(AUTO.into(), |value| value.to_string())
}
