//! Which of a peer's IP addresses lie on equal networks.

use crate::types::{Grade, GradedPath, Network, Path, Route};

/// Grades the `routes` of one link, which are in the peer's order of preference and stay in it.
///
/// A route equals an earlier one if this host has an interface in the subnet of each, and those have one speed.
pub(super) fn grade_routes(routes: &[Route], networks: &[Network], link: usize) -> Vec<GradedPath> {
    let near: Vec<_> = routes.iter().map(|route| networks.iter().find(|network| network.holds(route.ip))).collect();
    let mut graded = Vec::new();
    for (place, route) in routes.iter().enumerate() {
        let first_alike = |is_alike: fn(&Network, &Network) -> bool| {
            let is_match = |other: &Option<&Network>| other.zip(near[place]).is_some_and(|(a, b)| is_alike(a, b));
            near.iter().position(is_match).unwrap_or(place)
        };
        graded.push(GradedPath {
            path: Path::to_ip(route.link, route.ip),
            grade: Grade { link, within_link: first_alike(|a, b| a.megabits == b.megabits) as u32 },
            is_rail: first_alike(|a, b| a.interface == b.interface) == place,
        });
    }
    graded
}

/// Puts first the best route whose turn it is, so that a host's connections spread over its equal networks.
pub(super) fn take_turn(routes: &mut [Route], networks: &[Network], turn: usize) {
    let graded = grade_routes(routes, networks, 0);
    let best: Vec<_> =
        (0..routes.len()).filter(|&at| graded[at].is_rail && graded[at].grade == graded[0].grade).collect();
    // An interface that names no speed may be a management port.
    let has_known_speed = networks.iter().any(|network| network.holds(routes[0].ip) && network.megabits.is_some());
    if has_known_speed {
        routes[..=best[turn % best.len()]].rotate_right(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::LinkKind;

    fn networks() -> Vec<Network> {
        let network = |(interface, ip, prefix_len, megabits): (&str, &str, _, _)| Network {
            interface: interface.into(),
            ip: ip.parse().unwrap(),
            prefix_len,
            megabits: Some(megabits),
        };
        let all = [
            ("a", "192.0.2.1", 24, 25_000),
            ("b", "198.51.100.1", 24, 25_000),
            ("management", "203.0.113.1", 24, 1000),
            ("a", "2001:db8::1", 64, 25_000),
        ];
        all.map(network).into()
    }

    fn routes() -> [Route; 5] {
        ["192.0.2.2", "203.0.113.2", "2001:db8::2", "198.51.100.2", "198.18.0.2"].map(|ip| Route {
            link: LinkKind::Tcp,
            ip: ip.parse().unwrap(),
            folder: None,
        })
    }

    #[test]
    fn only_other_interfaces_of_the_same_speed_are_further_rails() {
        let graded = grade_routes(&routes(), &networks(), 0);
        let found: Vec<_> = graded.iter().map(|path| (path.grade.within_link, path.is_rail)).collect();
        assert_eq!(found, [(0, true), (1, true), (0, false), (0, true), (4, true)]);
    }

    #[test]
    fn connections_take_turns_among_the_best_rails() {
        let first = |turn| {
            let mut routes = routes();
            take_turn(&mut routes, &networks(), turn);
            routes[0].ip.to_string()
        };
        assert_eq!([0, 1, 2].map(first), ["192.0.2.2", "198.51.100.2", "192.0.2.2"]);
    }
}
