//! The settings of a DAT program: its line in `dat.conf`, and uDAPL's `DAPL_*` variables.

use std::env;

use super::variable::{self, Lookup, Setter, Value};
use super::{Settings, SettingsError, verbs};
use crate::types::Manager;

const INSTANCE: &str = "the instance data in dat.conf";

/// The managers whose IAs heed a variable. Those of shm and tcp count as `scm`'s.
const ALL: &[Manager] = Manager::ALL;
const CMA: &[Manager] = &[Manager::Cma];

/// A setter for a number of at most `$most`.
macro_rules! set {
    ($($field:ident).+, $most:expr) => {
        |settings, value| {
            if let Some(number) = value.number(0..=$most)? {
                settings.$($field).+ = number;
            }
            Ok(())
        }
    };
}

const DAPL_VARIABLES: &[(&str, &[Manager], Setter<Settings>)] = &[
    ("DAPL_SCM_NETDEV", &[Manager::Scm], |settings, value| {
        settings.interface = value.word()?;
        Ok(())
    }),
    ("DAPL_IB_MTU", ALL, |settings, value| {
        if let Some(mtu) = verbs::mtu(value)? {
            settings.verbs.tuning.highest_mtu = mtu;
        }
        Ok(())
    }),
    ("DAPL_IB_PKEY", ALL, |settings, value| {
        settings.verbs.pkey = value.number(0..=u16::MAX)?.filter(|pkey| *pkey != 0);
        Ok(())
    }),
    ("DAPL_IB_SL", ALL, set!(verbs.service_level, 15)),
    ("DAPL_TCLASS", ALL, set!(verbs.traffic_class, u8::MAX)),
    ("DAPL_CM_TOS", CMA, set!(verbs.traffic_class, u8::MAX)),
    ("DAPL_HOP_LIMIT", ALL, set!(verbs.tuning.hop_limit, u8::MAX)),
    ("DAPL_ACK_TIMER", ALL, |settings, value| {
        settings.verbs.tuning.ack_timeout = value.number(0..=31)?;
        Ok(())
    }),
    ("DAPL_ACK_RETRY", ALL, |settings, value| {
        settings.verbs.tuning.ack_retries = value.number(0..=7)?;
        Ok(())
    }),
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
        Self::for_dat_with(instance_data, &|name| env::var_os(name))
    }

    fn for_dat_with(instance_data: &str, lookup: Lookup<'_>) -> Result<Self, SettingsError> {
        let bad_line = |problem| SettingsError { name: INSTANCE, value: instance_data.into(), problem };
        let mut settings = Self { serves_dat_programs: true, ..Self::default() };

        // The line is read first, since its manager decides which of uDAPL's variables apply.
        settings.read_instance_data(instance_data).map_err(bad_line)?;
        for (name, managers, set) in DAPL_VARIABLES {
            if managers.contains(&settings.manager) {
                variable::read(name, *set, &mut settings, lookup)?;
            }
        }
        settings.read_variables(lookup)?;
        // It is read again, to override the variables.
        settings.read_instance_data(instance_data).map_err(bad_line)?;
        Ok(settings)
    }

    fn read_instance_data(&mut self, instance_data: &str) -> Result<(), String> {
        let lowered = instance_data.to_lowercase();
        let words: Vec<_> = lowered.split_whitespace().collect();
        let (link, manager) = match words[..] {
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
        self.set_links(&[link.parse()?]);
        self.manager = manager;
        match words[..] {
            ["tcp" | "cma", interface] => self.interface = Some(interface.into()),
            [_, device, ref port @ ..] => {
                self.verbs.devices = vec![(device.into(), Value(port.first().unwrap_or(&"")).number(0..=u8::MAX)?)];
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(all(test, feature = "verbs"))]
mod tests {
    use super::*;
    use crate::types::LinkKind;

    fn with(instance_data: &str, variables: &[(&str, &str)]) -> Result<Settings, SettingsError> {
        let lookup = |asked: &str| variables.iter().find(|(name, _)| *name == asked).map(|(_, value)| value.into());
        Settings::for_dat_with(instance_data, &lookup)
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
        assert_eq!(verbs.devices, [("mlx5_1".into(), Some(2))]);
        assert_eq!((verbs.service_level, verbs.traffic_class, verbs.tuning.ack_timeout), (3, 0x60, Some(20)));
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
