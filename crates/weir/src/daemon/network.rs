//! The manager's port, and the addresses that its tokens give out.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::net::if_::InterfaceFlags;
use tokio::net::{TcpListener, TcpSocket};
use weir_client::{Home, write_private};
use weir_manager::Reach;
use weir_protocol::{Code, Error};

use super::options::ManagerOptions;

/// The port that the help of `--listen` promises.
const DEFAULT_PORT: u16 = 7477;
/// This file in the home keeps the port for the next start, as the nodes know it.
const PORT_FILE: &str = "weir.port";
/// After a restart, every node dials at once.
const BACKLOG: u32 = 4096;

/// Reads `--listen`, which has an address, a port, or both.
fn parse_listen(text: &str) -> Result<(Option<IpAddr>, Option<u16>), Error> {
    if let Ok(both) = text.parse::<SocketAddr>() {
        Ok((Some(both.ip()), Some(both.port())))
    } else if let Ok(address) = text.trim_matches(['[', ']']).parse() {
        Ok((Some(address), None))
    } else if let Ok(port) = text.trim_start_matches(':').parse() {
        Ok((None, Some(port)))
    } else {
        let message = format!("`{text}` is not an address to listen on");
        let hint = "give an IP address, a port, or both, as in 0.0.0.0:7477";
        Err(Error::invalid(message, hint))
    }
}

fn check_host(host: &str) -> Result<(), Error> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let is_name = !host.is_empty() && host.chars().all(is_allowed);
    if is_name || host.parse::<IpAddr>().is_ok() {
        return Ok(());
    }
    let message = format!("`{host}` is not a host");
    Err(Error::invalid(
        message,
        "give a name or an address, with no port",
    ))
}

/// With no address, listens on every one: of IPv6 and IPv4 if it can, and else of IPv4.
fn bind(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    match address {
        Some(address) => bind_to(address, port),
        None => bind_to(Ipv6Addr::UNSPECIFIED.into(), port)
            .or_else(|_| bind_to(Ipv4Addr::UNSPECIFIED.into(), port)),
    }
}

fn bind_to(address: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = match address {
        IpAddr::V4(_) => TcpSocket::new_v4()?,
        IpAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    if address.is_ipv6() {
        nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Ipv6V6Only, &false)?;
    }
    socket.bind((address, port).into())?;
    socket.listen(BACKLOG)
}

fn last_port(home: &Home) -> Option<u16> {
    let text = std::fs::read_to_string(home.file(PORT_FILE)).ok()?;
    text.trim().parse().ok()
}

pub fn listen(home: &Home, options: &ManagerOptions) -> Result<(TcpListener, Reach), Error> {
    let (address, given_port) = match &options.listen {
        Some(text) => parse_listen(text)?,
        None => (None, None),
    };
    for host in &options.advertise {
        check_host(host)?;
    }
    // A port of 0 leaves the choice to Weir, which keeps to the port that it last had.
    let fixed_port = given_port.filter(|&port| port > 0).or(last_port(home));
    let listener = match fixed_port.or(given_port) {
        Some(port) => bind(address, port),
        None => match bind(address, DEFAULT_PORT) {
            Err(cause) if cause.kind() == ErrorKind::AddrInUse => bind(address, 0),
            result => result,
        },
    };
    let cannot_listen = |cause: io::Error| {
        let port = fixed_port.unwrap_or(DEFAULT_PORT);
        let place = match address {
            Some(address) => SocketAddr::new(address, port).to_string(),
            None => format!("port {port}"),
        };
        let message = format!("cannot listen on {place}: {cause}");
        let hint = "give --listen a free port, and an address of this machine";
        Error::new(Code::System, message, hint)
    };
    let listener = listener.map_err(cannot_listen)?;
    let bound = listener.local_addr().map_err(cannot_listen)?;
    let line = format!("{}\n", bound.port());
    write_private(&home.file(PORT_FILE), line.as_bytes())?;

    let hosts = if !options.advertise.is_empty() {
        options.advertise.clone()
    } else if bound.ip().is_unspecified() {
        own_hosts(bound.is_ipv6())
    } else {
        vec![bound.ip().to_string()]
    };
    let own = options.cert.clone().zip(options.key.clone());
    Ok((listener, Reach { bound, hosts, own }))
}

/// The addresses of the interfaces that others could reach, with those of IPv4 first.
fn own_addresses(with_v6: bool) -> Vec<IpAddr> {
    let mut addresses = Vec::new();
    for interface in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let is_usable = interface.flags.contains(InterfaceFlags::IFF_RUNNING)
            && !interface.flags.contains(InterfaceFlags::IFF_LOOPBACK);
        if is_usable && let Some(address) = interface.address {
            if let Some(v4) = address.as_sockaddr_in() {
                addresses.push(IpAddr::from(v4.ip()));
            } else if let Some(v6) = address.as_sockaddr_in6()
                && with_v6
                && !v6.ip().is_unicast_link_local()
            {
                addresses.push(IpAddr::from(v6.ip()));
            }
        }
    }
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

/// Addresses come first, as a machine's name often resolves only on itself. The name outlasts a
/// change of address.
fn own_hosts(with_v6: bool) -> Vec<String> {
    let mut hosts: Vec<_> = own_addresses(with_v6)
        .iter()
        .map(IpAddr::to_string)
        .collect();
    let name = nix::unistd::gethostname()
        .ok()
        .and_then(|name| name.into_string().ok());
    match name {
        Some(name) if !hosts.is_empty() => hosts.push(name),
        _ => hosts.push("127.0.0.1".into()),
    }
    hosts
}
