//! Finds which of the ports where gangs meet are taken on this node.

use procfs::net::{TcpState, tcp, tcp6};
use weir_protocol::agent::GANG_PORTS;

pub fn in_use() -> Vec<u16> {
    // A machine without IPv6 has no second table.
    let sockets = [tcp(), tcp6()].into_iter().flatten().flatten();
    // Servers, PyTorch's among them, set SO_REUSEADDR, and so can take a port whose last connection
    // is closing.
    let open = sockets.filter(|socket| socket.state != TcpState::TimeWait);
    let mut ports: Vec<_> = open
        .map(|socket| socket.local_address.port())
        .filter(|port| GANG_PORTS.contains(port))
        .collect();
    ports.sort_unstable();
    ports.dedup();
    ports
}
