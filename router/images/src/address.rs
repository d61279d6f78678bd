//! Decides which addresses pictures may be fetched from. Does no I/O.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use url::Host;

use crate::ImageError;

/// One entry of `--allow-image-hosts`.
#[derive(Clone, Debug, PartialEq)]
pub enum AllowedHost {
    /// Whatever this name resolves to.
    Name(String),
    /// These addresses, under any name.
    Range(IpNet),
}

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Ok(range) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Range(range));
        }
        match Host::parse(text) {
            Ok(Host::Ipv4(address)) => Ok(Self::Range(IpAddr::from(address).into())),
            Ok(Host::Ipv6(address)) => Ok(Self::Range(IpAddr::from(address).into())),
            Ok(Host::Domain(name)) if !name.contains('*') => {
                Ok(Self::Name(name.trim_end_matches('.').to_owned()))
            }
            // An empty variable or a trailing comma: it matches no host.
            Err(url::ParseError::EmptyHost) => Ok(Self::Name(String::new())),
            _ => Err("give a name, an address or a CIDR range, with no scheme, port or wildcard"),
        }
    }
}

impl fmt::Display for AllowedHost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Range(range) => range.fmt(formatter),
        }
    }
}

/// Whether `address`, which `host` stands for, may be connected to.
pub fn check(allowed: &[AllowedHost], host: &str, address: IpAddr) -> Result<(), ImageError> {
    let listed = allowed.iter().any(|entry| match entry {
        AllowedHost::Name(name) => !name.is_empty() && name == host.trim_end_matches('.'),
        AllowedHost::Range(range) => range.contains(&address.to_canonical()),
    });
    match restriction(address) {
        Some(kind) if !listed => Err(ImageError::Refused { host: host.to_owned(), kind }),
        _ => Ok(()),
    }
}

const LOOPBACK: Option<&str> = Some("a loopback");
const PRIVATE: Option<&str> = Some("a private");
const LINK_LOCAL: Option<&str> = Some("a link-local");
const RESERVED: Option<&str> = Some("a reserved");

/// What keeps an address off the public internet, if anything does.
fn restriction(address: IpAddr) -> Option<&'static str> {
    match address {
        IpAddr::V4(address) => restriction_v4(address),
        IpAddr::V6(address) => restriction_v6(address),
    }
}

fn restriction_v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        // Connecting to 0.0.0.0 reaches this machine.
        [127, ..] | [0, 0, 0, 0] => LOOPBACK,
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => PRIVATE,
        [169, 254, ..] => LINK_LOCAL,
        [0 | 224.., ..] | [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 18 | 19, ..] => RESERVED,
        [198, 51, 100, _] | [203, 0, 113, _] => RESERVED,
        // Azure serves each machine's configuration on this one public address.
        [168, 63, 129, 16] => RESERVED,
        _ => None,
    }
}

fn restriction_v6(address: Ipv6Addr) -> Option<&'static str> {
    let embedded = |high: u16, low: u16| restriction_v4((u32::from(high) << 16 | u32::from(low)).into());
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => LOOPBACK,
        // Mapped, NAT64 and 6to4 addresses lead to the IPv4 address inside them.
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] => embedded(high, low),
        [0x2002, high, low, ..] => embedded(high, low),
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => PRIVATE,
        [0xfe80..=0xfebf, ..] => LINK_LOCAL,
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => RESERVED,
        [0x2000..=0x3fff, ..] => None,
        _ => RESERVED,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_classified() {
        for (kind, addresses) in [
            (LOOPBACK, "127.0.0.1 127.255.0.9 0.0.0.0 ::1 :: ::ffff:127.0.0.1 2002:7f00:1::"),
            (PRIVATE, "10.0.0.1 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.1 fd00::1 64:ff9b::a00:1"),
            (LINK_LOCAL, "169.254.0.1 169.254.255.254 fe80::1 febf::1 ::ffff:169.254.1.1"),
            (RESERVED, "0.1.2.3 224.0.0.1 255.255.255.255 192.0.0.8 198.18.0.1 203.0.113.5"),
            (RESERVED, "ff02::1 2001::1 2001:db8::1 ::10.0.0.1 64:ff9b:1::1 100::1"),
            (None, "11.0.0.1 172.15.255.255 172.32.0.0 100.128.0.1 223.255.255.255 169.253.0.1"),
            (None, "2600::1 2001:200::1 ::ffff:11.0.0.1 64:ff9b::b00:1 2002:b00:1::"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(restriction(address.parse().unwrap()), kind, "{address}");
            }
        }
    }

    #[test]
    fn only_what_is_listed_is_let_through() {
        for (list, host, address, passes) in [
            ("", "pictures.test", "11.0.0.1", true),
            ("", "pictures.test", "10.0.0.1", false),
            ("Pictures.Test", "pictures.test.", "10.0.0.1", true),
            ("pictures.test", "other.pictures.test", "10.0.0.1", false),
            ("localhost", "127.0.0.1", "127.0.0.1", false),
            ("127.0.0.1", "localhost", "127.0.0.1", true),
            ("127.0.0.1", "127.0.0.2", "127.0.0.2", false),
            ("a.test, 10.0.0.0/8,", "b.test", "::ffff:10.9.9.9", true),
            ("[::1]", "[::1]", "::1", true),
            ("::1", "[::1]", "::1", true),
        ] {
            let allowed: Vec<AllowedHost> = list.split(',').map(|entry| entry.parse().unwrap()).collect();
            assert_eq!(check(&allowed, host, address.parse().unwrap()).is_ok(), passes, "{list} {host}");
        }
    }

    #[test]
    fn entries_that_would_match_nothing_are_refused() {
        for entry in ["http://pictures.test", "pictures.test:8080", "*.test", "10.0.0.0/99"] {
            assert!(entry.parse::<AllowedHost>().is_err(), "{entry}");
        }
    }
}
