//! The manager's port, and the addresses that its tokens give out.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nix::net::if_::InterfaceFlags;
use tokio::net::{TcpListener, TcpSocket};
use weir_client::{Home, write_private};
use weir_manager::Reach;
use weir_protocol::{Code, Error};

use super::ManagerOptions;

const USUAL_PORT: u16 = 7477;
/// After a restart, every node dials at once.
const BACKLOG: u32 = 4096;

fn parse(listen: &str) -> Option<(Option<IpAddr>, Option<u16>)> {
    let both = listen
        .parse()
        .map(|both: SocketAddr| (Some(both.ip()), Some(both.port())));
    let address = || {
        listen
            .trim_matches(['[', ']'])
            .parse()
            .map(|address| (Some(address), None))
    };
    both.or_else(|_| address())
        .ok()
        .or_else(|| Some((None, Some(listen.trim_start_matches(':').parse().ok()?))))
}

fn bind(address: Option<IpAddr>, port: u16) -> io::Result<TcpListener> {
    let on = |address: IpAddr| {
        let socket = if address.is_ipv4() {
            TcpSocket::new_v4()
        } else {
            TcpSocket::new_v6()
        }?;
        socket.set_reuseaddr(true)?;
        if address.is_ipv6() {
            nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::Ipv6V6Only, &false)?;
        }
        socket
            .bind((address, port).into())
            .and_then(|()| socket.listen(BACKLOG))
    };
    address.map_or_else(
        || on(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| on(Ipv4Addr::UNSPECIFIED.into())),
        on,
    )
}

/// A port that is left to Weir is kept for the next start, as the nodes know it.
pub fn listen(home: &Home, options: &ManagerOptions) -> Result<(TcpListener, Reach), Error> {
    let (address, port) = options
        .listen
        .as_deref()
        .map_or(Some((None, None)), parse)
        .ok_or_else(|| {
            let message = format!(
                "`{}` is not an address to listen on",
                options.listen.as_deref().unwrap_or_default()
            );
            Error::invalid(
                message,
                "give an IP address, a port, or both, as in 0.0.0.0:7477",
            )
        })?;
    if let Some(host) = options.advertise.iter().find(|host| {
        host.parse::<IpAddr>().is_err()
            && (host.is_empty()
                || !host
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)))
    }) {
        return Err(Error::invalid(
            format!("`{host}` is not a host"),
            "give a name or an address, with no port",
        ));
    }
    let kept = std::fs::read_to_string(home.file("weir.port"))
        .ok()
        .and_then(|port| port.trim().parse().ok());
    let listener = match port.filter(|&port| port > 0).or(kept).or(port) {
        Some(port) => bind(address, port),
        None => bind(address, USUAL_PORT).or_else(|cause| {
            if cause.kind() == ErrorKind::AddrInUse {
                bind(address, 0)
            } else {
                Err(cause)
            }
        }),
    };
    let (bound, listener) = listener
        .and_then(|listener| Ok((listener.local_addr()?, listener)))
        .map_err(|cause| {
            let port = port.filter(|&port| port > 0).or(kept).unwrap_or(USUAL_PORT);
            let place = address.map_or(format!("port {port}"), |address| {
                SocketAddr::new(address, port).to_string()
            });
            Error::new(
                Code::System,
                format!("cannot listen on {place}: {cause}"),
                "give --listen a free port, and an address of this machine",
            )
        })?;
    write_private(
        &home.file("weir.port"),
        format!("{}\n", bound.port()).as_bytes(),
    )?;
    let hosts = match bound.ip() {
        _ if !options.advertise.is_empty() => options.advertise.clone(),
        any if any.is_unspecified() => own_hosts(any.is_ipv6()),
        one => vec![one.to_string()],
    };
    Ok((
        listener,
        Reach {
            bound,
            hosts,
            own: options.cert.clone().zip(options.key.clone()),
        },
    ))
}

/// Addresses first, as a machine's name often resolves only on itself. The name outlasts a change of address.
fn own_hosts(with_v6: bool) -> Vec<String> {
    let is_usable = |flags: InterfaceFlags| {
        flags.contains(InterfaceFlags::IFF_RUNNING) && !flags.contains(InterfaceFlags::IFF_LOOPBACK)
    };
    let addresses = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter(|interface| is_usable(interface.flags));
    let addresses = addresses
        .filter_map(|interface| interface.address)
        .filter_map(|address| {
            let v6 = address
                .as_sockaddr_in6()
                .map(|v6| v6.ip())
                .filter(|v6| with_v6 && !v6.is_unicast_link_local());
            address
                .as_sockaddr_in()
                .map(|v4| IpAddr::from(v4.ip()))
                .or(v6.map(IpAddr::from))
        });
    let mut addresses: Vec<_> = addresses.collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    let name = nix::unistd::gethostname()
        .ok()
        .and_then(|name| name.into_string().ok())
        .filter(|_| !addresses.is_empty());
    addresses
        .iter()
        .map(IpAddr::to_string)
        .chain([name.unwrap_or("127.0.0.1".into())])
        .collect()
}
