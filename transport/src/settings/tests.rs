use super::*;

fn with(name: &str, value: &str) -> Result<Settings, SettingsError> {
    Settings::from_lookup(&|asked| (asked == name).then(|| value.into()))
}

#[test]
fn values_are_read_as_people_type_them() {
    assert!(with("HAWSER_CONNECT", " ALL").unwrap().connect_all);
    assert_eq!(with("HAWSER_COLLECTIVES", "No,").unwrap().collectives, Some(false));
    assert_eq!(with("HAWSER_LINKS", " TCP").unwrap().links, [LinkKind::Tcp]);
}

#[test]
fn a_bad_value_is_named() {
    let bad = [("HAWSER_CONNECT", "some"), ("HAWSER_RANK", "-1"), ("HAWSER_SIZE", "0"), ("HAWSER_JOIN_TIMEOUT", "0")];
    for (name, value) in bad {
        assert!(with(name, value).unwrap_err().to_string().starts_with(name));
    }
}

#[test]
fn a_key_keeps_its_case_and_is_never_shown() {
    let settings = with("HAWSER_KEY", " Open, Sesame\n").unwrap();
    assert_eq!(settings.key, Some(Secret::from_key(b"Open, Sesame")));
    assert!(!format!("{settings:?} {:?}", settings.describe()).contains("Sesame"));
}

#[test]
fn every_default_can_be_set_as_it_is_shown() {
    for SettingInfo { name, default, .. } in Settings::default().describe() {
        assert!(with(name, &default).unwrap().describe().iter().all(|setting| setting.value == setting.default));
    }
}

#[test]
fn an_unknown_name_is_matched_to_the_nearest_of_either_crate() {
    assert_eq!(correct_spelling("HAWSER_LINK"), Some("HAWSER_LINKS"));
    assert_eq!(correct_spelling("HAWSER_RANKS"), Some("HAWSER_RANK"));
    assert_eq!(correct_spelling("hawser_log"), Some("HAWSER_LOG"));
    assert_eq!(correct_spelling("HAWSER_LOG"), None);
    assert_eq!(correct_spelling("PATH"), None);
}
