//! The settings of a DAT program: its line in `dat.conf`, and uDAPL's `DAPL_*` variables.

use std::env;
use std::ffi::OsString;

use super::{Manager, Setter, Settings, SettingsError, VARIABLES, number, single};
use crate::types::LinkKind;

const INSTANCE: &str = "the instance data in dat.conf";

/// The managers whose IAs heed a variable. Those of shm and tcp count as `scm`'s.
const ALL: &[Manager] = Manager::ALL;
const CMA: &[Manager] = &[Manager::Cma];

/// A setter for a number of at most `$most`.
macro_rules! set {
    ($($field:ident).+, $most:expr) => {
        |settings, items| number(items, $most).map(|value| settings.$($field).+ = value.unwrap_or(settings.$($field).+))
    };
}

const DAPL_VARIABLES: &[(&str, &[Manager], Setter)] = &[
    ("DAPL_SCM_NETDEV", &[Manager::Scm], |settings, items| {
        single(items).map(|name| settings.interface = name.map(Into::into))
    }),
    ("DAPL_IB_MTU", ALL, |settings, items| {
        let mtu = number::<u32>(items, 4096)?.filter(|mtu| *mtu >= 256 && mtu.is_power_of_two());
        mtu.map(|mtu| settings.verbs.tuning.highest_mtu = mtu).ok_or("use 256, 512, 1024, 2048 or 4096".into())
    }),
    ("DAPL_IB_PKEY", ALL, |settings, items| {
        number(items, u16::MAX).map(|pkey| settings.verbs.pkey = pkey.filter(|pkey| *pkey != 0))
    }),
    ("DAPL_IB_SL", ALL, set!(verbs.service_level, 15)),
    ("DAPL_TCLASS", ALL, set!(verbs.traffic_class, u8::MAX)),
    ("DAPL_CM_TOS", CMA, set!(verbs.traffic_class, u8::MAX)),
    ("DAPL_HOP_LIMIT", ALL, set!(verbs.tuning.hop_limit, u8::MAX)),
    ("DAPL_ACK_TIMER", ALL, set!(verbs.tuning.ack_timeout, 31)),
    ("DAPL_ACK_RETRY", ALL, set!(verbs.tuning.ack_retries, 7)),
    ("DAPL_RNR_TIMER", ALL, set!(verbs.tuning.rnr_pause, 31)),
    ("DAPL_RNR_RETRY", ALL, set!(verbs.tuning.rnr_retries, 7)),
    ("DAPL_CM_ARP_TIMEOUT_MS", CMA, set!(verbs.tuning.address_milliseconds, u16::MAX)),
    ("DAPL_CM_ROUTE_TIMEOUT_MS", CMA, set!(verbs.tuning.route_milliseconds, u16::MAX)),
    // One limit serves all of cma's steps, so the last of these that is set gives it.
    ("DAPL_MAX_CM_RETRIES", CMA, set!(manager_retries, 1000)),
    ("DAPL_CM_ARP_RETRY_COUNT", CMA, set!(manager_retries, 1000)),
    ("DAPL_CM_ROUTE_RETRY_COUNT", CMA, set!(manager_retries, 1000)),
    ("DAPL_UCM_RETRY", &[Manager::Ucm], set!(manager_retries, 1000)),
];

impl Settings {
    /// The settings of the IA whose line in `dat.conf` has this instance data.
    ///
    /// That is `shm`, `tcp [INTERFACE]`, `cma [INTERFACE]`, `scm [DEVICE [PORT]]` or `ucm [DEVICE [PORT]]`. What it names
    /// goes before the `HAWSER_*` variables, and those go before uDAPL's `DAPL_*` variables.
    pub fn for_dat(instance_data: &str) -> Result<Self, SettingsError> {
        Self::for_dat_with(instance_data, |name| env::var_os(name))
    }

    fn for_dat_with(instance_data: &str, lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self, SettingsError> {
        let lowered = instance_data.to_lowercase();
        let words: Vec<_> = lowered.split_whitespace().collect();
        let choose = |settings: &mut Self| {
            settings.choose_instance(&words).map_err(|problem| SettingsError {
                name: INSTANCE,
                value: instance_data.into(),
                problem,
            })
        };
        let mut settings = Self { serves_dat_programs: true, ..Self::default() };
        choose(&mut settings)?;
        let manager = settings.manager;
        for (name, _, set) in DAPL_VARIABLES.iter().filter(|(_, managers, _)| managers.contains(&manager)) {
            settings.apply(name, lookup(name), *set)?;
        }
        VARIABLES.iter().try_for_each(|variable| settings.apply(variable.name, lookup(variable.name), variable.set))?;
        choose(&mut settings)?;
        Ok(settings)
    }

    fn choose_instance(&mut self, words: &[&str]) -> Result<(), String> {
        let (link, manager) = match *words {
            ["shm"] => ("shm", Manager::Scm),
            ["tcp"] | ["tcp", _] => ("tcp", Manager::Scm),
            ["cma"] | ["cma", _] => ("verbs", Manager::Cma),
            ["scm", ..] if words.len() <= 3 => ("verbs", Manager::Scm),
            ["ucm", ..] if words.len() <= 3 => ("verbs", Manager::Ucm),
            _ => {
                return Err(
                    "use shm, tcp [INTERFACE], cma [INTERFACE], scm [DEVICE [PORT]] or ucm [DEVICE [PORT]]".into()
                );
            }
        };
        (self.links, self.manager) = (vec![link.parse::<LinkKind>()?], manager);
        match *words {
            ["tcp" | "cma", interface] => self.interface = Some(interface.into()),
            [_, device, ref port @ ..] => {
                self.verbs.device = Some(device.into());
                self.verbs.port = if port.is_empty() { None } else { number(port, u8::MAX)? };
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "verbs"))]
mod tests {
    use super::*;

    fn with(instance_data: &str, variables: &[(&str, &str)]) -> Result<Settings, SettingsError> {
        let lookup = |asked: &str| variables.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.into());
        Settings::for_dat_with(instance_data, lookup)
    }

    #[test]
    fn the_line_goes_before_hawsers_variables_and_those_before_udapls() {
        let variables = [
            ("HAWSER_LINKS", "tcp"),
            ("HAWSER_CM", "cma"),
            ("HAWSER_DEVICE", "mlx4_0"),
            ("HAWSER_SERVICE_LEVEL", "3"),
            ("DAPL_IB_SL", "5"),
            ("DAPL_TCLASS", " 0x60 "),
            ("DAPL_ACK_TIMER", "20"),
        ];
        let Settings { links, manager, verbs, .. } = with(" UCM  mlx5_1 2 ", &variables).unwrap();
        assert_eq!((links, manager), (vec![LinkKind::Verbs], Manager::Ucm));
        assert_eq!((verbs.device.as_deref(), verbs.port), (Some("mlx5_1"), Some(2)));
        assert_eq!((verbs.service_level, verbs.traffic_class, verbs.tuning.ack_timeout), (3, 0x60, 20));
    }

    #[test]
    fn a_variable_reaches_only_the_manager_that_udapl_gives_it_to() {
        let variables = [("DAPL_UCM_RETRY", "3"), ("DAPL_MAX_CM_RETRIES", "4"), ("DAPL_SCM_NETDEV", "ib0")];
        let chosen = |line| with(line, &variables).map(|found| (found.manager_retries, found.interface)).unwrap();
        assert_eq!([chosen("ucm"), chosen("cma"), chosen("scm")], [(3, None), (4, None), (15, Some("ib0".into()))]);
    }

    #[test]
    fn udapls_defaults_can_be_spelt_out_and_choose_no_port() {
        assert!(!with("scm", &[("DAPL_IB_MTU", "4096"), ("DAPL_IB_PKEY", "0")]).unwrap().verbs.is_chosen());
    }

    #[test]
    fn a_bad_line_or_value_is_named() {
        assert!(with("ib0 0", &[]).unwrap_err().to_string().contains("dat.conf=\"ib0 0\": use shm"));
        assert!(with("scm", &[("DAPL_IB_MTU", "1500")]).unwrap_err().to_string().starts_with("DAPL_IB_MTU"));
    }
}
