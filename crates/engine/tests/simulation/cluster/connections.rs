//! Carries messages between the model's agents and the engine, as the manager's WebSockets do.

use std::mem::take;

use weir_core::SECOND;
use weir_engine::commands::{Connect, Disconnect, Report};
use weir_engine::{Decision, LinkChange};
use weir_protocol::agent::FromAgent;
use weir_protocol::units::Micros;

use super::Cluster;
use crate::agent::Context;
use crate::network::Connection;

/// After this long without a word an agent dials again, as it does with failover.
const AGENT_PATIENCE: Micros = 2 * SECOND;
/// The manager waits longer, so an agent's old connection may outlive the start of its next.
const MANAGER_PATIENCE: Micros = 6 * SECOND;

impl Cluster {
    fn delay(&mut self) -> Micros {
        let longest = if self.faults.is_some() {
            self.dice.of([1, 1, 1, 800])
        } else {
            1
        };
        self.dice.milliseconds(0..longest)
    }

    pub(super) fn connection_of(&mut self, agent: usize) -> Option<&mut Connection> {
        self.connections
            .iter_mut()
            .find(|it| it.agent == agent && !it.is_abandoned)
    }

    pub(super) fn are_all_connected(&self) -> bool {
        let is_sound =
            |it: &Connection| it.node.is_some() && !it.is_abandoned && !it.is_stalled(self.time);
        self.connections.len() == self.agents.len() && self.connections.iter().all(is_sound)
    }

    /// A heartbeat renews the node's lease, and shows the manager that the node lives.
    pub(super) fn exchange_heartbeats(&mut self) {
        for connection in &mut self.connections {
            if connection.is_abandoned {
                continue;
            }
            if connection.is_stalled(self.time) {
                connection.is_abandoned = self.time >= connection.last_heard + AGENT_PATIENCE;
            } else if connection.node.is_some() {
                connection.last_heard = self.time;
                let agent = &mut self.agents[connection.agent];
                agent.lease_ends = self.time + agent.terms.lease;
            }
        }
    }

    pub(super) fn dial(&mut self) {
        for agent in 0..self.agents.len() {
            if !self.manager.is_up()
                || self.connection_of(agent).is_some()
                || self.is_partitioned(agent)
            {
                continue;
            }
            self.last_link += 1;
            let mut connection = Connection::new(self.last_link, agent, self.time);
            let hello = FromAgent::Hello(self.agents[agent].hello().into());
            connection
                .to_manager
                .send(self.time + self.delay(), vec![hello]);
            if self.faults.is_some() && self.dice.one_in(8) {
                connection.stalled_until = self.time + self.dice.within(0..MANAGER_PATIENCE);
            }
            self.connections.push(connection);
        }
    }

    /// Gives the agents what has reached them, and sends on what they have to report.
    pub(super) fn carry_messages(&mut self) {
        let time = self.time;
        for connection in self
            .connections
            .iter_mut()
            .filter(|it| !it.is_abandoned && !it.is_stalled(time))
        {
            let agent = &mut self.agents[connection.agent];
            while let Some(batch) = connection.to_agent.receive(time) {
                for message in batch {
                    self.manager
                        .log(|| format!("{} hears {message:?}", agent.name));
                    agent.hear(
                        message,
                        &mut Context {
                            time,
                            dice: &mut self.dice,
                            oracle: &mut self.oracle,
                        },
                    );
                    agent.lease_ends = agent
                        .lease_ends
                        .max(connection.last_heard + agent.terms.lease);
                }
            }
        }
        for agent in 0..self.agents.len() {
            let reports = take(&mut self.agents[agent].reports);
            if reports.is_empty() {
                continue;
            }
            let arrives_at = time + self.delay();
            let copies = if self.faults.is_some() && self.dice.one_in(10) {
                2
            } else {
                1
            };
            let Some(connection) = self.connection_of(agent) else {
                continue;
            };
            for _ in 0..copies {
                connection.to_manager.send(arrives_at, reports.clone());
            }
        }
    }

    fn has_timed_out(&self, connection: &Connection) -> bool {
        connection.is_abandoned && self.time >= connection.last_heard + MANAGER_PATIENCE
    }

    pub(super) fn has_news_for_manager(&self) -> bool {
        self.connections
            .iter()
            .any(|it| it.has_news_for_manager(self.time) || self.has_timed_out(it))
    }

    pub(super) fn hear_agents(&mut self) {
        for mut connection in take(&mut self.connections) {
            let is_refused = self.hear_connection(&mut connection).is_err();
            if !is_refused && !self.has_timed_out(&connection) {
                self.connections.push(connection);
            } else if let Some(node) = connection.node {
                let last_heard = self.manager.clock(connection.last_heard).steady;
                self.manager
                    .execute(Disconnect {
                        node,
                        link: connection.link,
                        last_heard,
                    })
                    .unwrap();
            }
        }
    }

    fn hear_connection(&mut self, connection: &mut Connection) -> Result<(), weir_protocol::Error> {
        let link = connection.link;
        while connection.has_news_for_manager(self.time) {
            let mut reports = connection.to_manager.receive(self.time).unwrap();
            self.manager.log(|| format!("link {link} says {reports:?}"));
            if connection.is_abandoned {
                self.manager.count(if connection.node.is_some() {
                    "late report"
                } else {
                    "late hello"
                });
            }
            if let Some(node) = connection.node {
                self.manager.execute(Report {
                    node,
                    link,
                    reports,
                })?;
            } else if let Some(FromAgent::Hello(hello)) = reports.pop() {
                let (node, _) = self.manager.execute(Connect {
                    hello: *hello,
                    host: "host".into(),
                    link,
                    token: None,
                })?;
                connection.node = Some(node);
                connection.last_heard = self.time;
            }
        }
        Ok(())
    }

    pub(super) fn deliver(&mut self, decision: Decision) {
        for change in decision.link_changes {
            let (LinkChange::Attach(node, _) | LinkChange::Close(node)) = change;
            for connection in self
                .connections
                .iter_mut()
                .filter(|it| it.node == Some(node))
            {
                // The manager stops writing to the node's old connection, and may still read from
                // it.
                connection.is_abandoned |= connection.is_attached;
                connection.is_attached = change == LinkChange::Attach(node, connection.link);
            }
        }
        for (node, batch) in decision.to_agents {
            let arrives_at = self.time + self.delay();
            if let Some(connection) = self
                .connections
                .iter_mut()
                .find(|it| it.node == Some(node) && it.is_attached)
            {
                connection.to_agent.send(arrives_at, batch);
            }
        }
    }
}
