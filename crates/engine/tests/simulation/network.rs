//! A model of an agent's connection. Messages keep their order, as on TCP, but may be slow, and
//! either end may give up while the other still listens.

use std::collections::VecDeque;

use weir_core::NodeId;
use weir_engine::LinkId;
use weir_protocol::agent::{FromAgent, ToAgent};
use weir_protocol::units::Micros;

pub struct Connection {
    pub link: LinkId,
    /// Which of the model's agents dialled it.
    pub agent: usize,
    /// Set once the engine has taken the node in.
    pub node: Option<NodeId>,
    /// What the engine sends to that node goes by this connection.
    pub is_attached: bool,
    pub to_manager: Pipe<Vec<FromAgent>>,
    pub to_agent: Pipe<Vec<ToAgent>>,
    /// Nothing gets through before this.
    pub stalled_until: Micros,
    /// When the two ends last exchanged a heartbeat.
    pub last_heard: Micros,
    /// The agent has hung up, though what it sent may still arrive.
    pub is_abandoned: bool,
}

pub struct Pipe<T>(VecDeque<(Micros, T)>);

impl<T> Pipe<T> {
    pub fn send(&mut self, arrives_at: Micros, message: T) {
        self.0.push_back((arrives_at, message));
    }

    pub fn receive(&mut self, time: Micros) -> Option<T> {
        self.0
            .pop_front_if(|(at, _)| *at <= time)
            .map(|(_, message)| message)
    }

    pub fn next_arrival(&self) -> Option<Micros> {
        self.0.front().map(|&(at, _)| at)
    }
}

impl Connection {
    pub fn new(link: LinkId, agent: usize, time: Micros) -> Self {
        Self {
            link,
            agent,
            node: None,
            is_attached: false,
            to_manager: Pipe(VecDeque::new()),
            to_agent: Pipe(VecDeque::new()),
            stalled_until: 0,
            last_heard: time,
            is_abandoned: false,
        }
    }

    pub fn is_stalled(&self, time: Micros) -> bool {
        time < self.stalled_until
    }

    pub fn has_news_for_manager(&self, time: Micros) -> bool {
        !self.is_stalled(time) && self.to_manager.next_arrival().is_some_and(|at| at <= time)
    }

    pub fn next_arrival(&self) -> Option<Micros> {
        let to_agent = self.to_agent.next_arrival().filter(|_| !self.is_abandoned);
        let next = self
            .to_manager
            .next_arrival()
            .into_iter()
            .chain(to_agent)
            .min()?;
        Some(next.max(self.stalled_until))
    }
}
