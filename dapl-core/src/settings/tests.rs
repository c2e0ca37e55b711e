use super::*;

fn with(name: &str, value: &str) -> Result<Settings, SettingsError> {
    Settings::from_lookup(&|asked| (asked == name).then(|| value.into()))
}

#[test]
fn links_are_read_as_people_type_them() {
    assert_eq!(with("HAWSER_LINKS", " TCP, ,Shm,tcp,").unwrap().links, [LinkKind::Tcp, LinkKind::Shm]);
    assert_eq!(with("HAWSER_LINKS", " , ").unwrap().links, LinkKind::ALL);
}

#[test]
fn a_bad_value_is_named_with_what_would_do() {
    let message = with("HAWSER_LINKS", "shm,udp").unwrap_err().to_string();
    assert!(message.starts_with(r#"HAWSER_LINKS="shm,udp": "udp" is not a link: choose from shm,"#), "{message}");
    assert!(with("HAWSER_SERVICE_LEVEL", "16").unwrap_err().to_string().contains("from 0 to 15"));
    assert!(with("HAWSER_MTU", "1500").unwrap_err().to_string().contains("2048"));
    assert!(with("HAWSER_LOG", "inof").unwrap_err().to_string().contains(r#""inof" is not a level"#));
}

#[test]
fn verbs_settings_are_read_as_people_type_them() {
    let verbs = with("HAWSER_DEVICE", " MLX5_0 : 2 ").unwrap().verbs;
    assert_eq!(verbs.devices, [("mlx5_0".into(), Some(2))]);
    assert_eq!(with("HAWSER_PKEY", "0X80FF").unwrap().verbs.pkey, Some(0x80ff));
    assert_eq!(with("HAWSER_CM", "UCM").unwrap().manager, Manager::Ucm);
}

#[test]
fn network_settings_are_read_as_people_type_them() {
    assert_eq!(with("HAWSER_PORTS", " 5000 - 5009 ").unwrap().ports, Some(5000..=5009));
    assert_eq!(with("HAWSER_PORTS", "5000").unwrap().ports, Some(5000..=5000));
    assert_eq!(with("HAWSER_SHM_DIR", "/Jobs/a, b").unwrap().shm_dir, Some("/Jobs/a, b".into()));
    for (name, value) in [
        ("HAWSER_PORTS", "9-5"),
        ("HAWSER_PORTS", "0-70000"),
        ("HAWSER_SHM_DIR", "here"),
        ("HAWSER_HOST_TIMEOUT", "5"),
        ("HAWSER_INTERFACE", "192.0.2.0/33"),
    ] {
        assert!(with(name, value).unwrap_err().to_string().starts_with(name));
    }
}

#[test]
fn links_are_explicit_once_any_is_named() {
    assert!(with("HAWSER_LINKS", "shm,tcp").unwrap().links_are_explicit());
    assert!(!with("HAWSER_LINKS", " , ").unwrap().links_are_explicit());
    assert!(!Settings::default().links_are_explicit());
}
