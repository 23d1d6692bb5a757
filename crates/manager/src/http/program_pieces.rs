//! Sends a large program to a node once, in pieces, and not whole with each of its grants. One
//! array with a large environment would otherwise cost the manager its size times the number of
//! cores in the cluster (R10).

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use weir_protocol::agent::{Order, Program, ToAgent, encode};

/// A usual environment has a few kilobytes, and is quicker to send whole.
const LARGE_BYTES: usize = 16 << 10;
/// A connection keeps a buffer as large as the largest message that it has sent.
const PIECE_BYTES: usize = 32 << 10;
/// The jobs that start in one turn go to all their nodes at about the same time, so few need be
/// remembered.
const ENCODINGS_KEPT: usize = 16;

/// The latest large programs, encoded. Every connection sends slices of the same bytes.
#[derive(Default)]
pub struct Encodings(Mutex<VecDeque<(Weak<Program>, Bytes)>>);

impl Encodings {
    fn of(&self, program: &Arc<Program>) -> Bytes {
        let mut latest = self.0.lock().expect("no holder panics");
        if let Some((_, bytes)) = latest.iter().find(|(known, _)| is_same(known, program)) {
            return bytes.clone();
        }
        let bytes = Bytes::from(encode(program));
        latest.truncate(ENCODINGS_KEPT - 1);
        latest.push_front((Arc::downgrade(program), bytes.clone()));
        bytes
    }
}

/// A weak reference keeps the allocation, so no other program can come to have the same address.
fn is_same(known: &Weak<Program>, program: &Arc<Program>) -> bool {
    known.as_ptr() == Arc::as_ptr(program)
}

fn is_large(program: &Program) -> bool {
    let command: usize = program
        .run
        .command
        .iter()
        .map(|argument| argument.0.len())
        .sum();
    command + program.environment.len() > LARGE_BYTES
}

/// Sends programs over one agent's connection.
pub struct PieceSender<'a> {
    encodings: &'a Encodings,
    /// The agent of the first release takes only whole programs.
    takes_pieces: bool,
    /// The program that the agent has.
    sent: Weak<Program>,
}

impl<'a> PieceSender<'a> {
    pub fn new(encodings: &'a Encodings, takes_pieces: bool) -> Self {
        Self {
            encodings,
            takes_pieces,
            sent: Weak::new(),
        }
    }

    /// Takes messages until one brings a new large program, and returns what is to be sent in their
    /// place. So only one such program is being sent at a time, however many the batch has.
    pub fn next_messages(&mut self, batch: &mut impl Iterator<Item = ToAgent>) -> Vec<ToAgent> {
        let mut messages = Vec::new();
        for message in batch {
            match message {
                ToAgent::Order {
                    grant,
                    order:
                        Order::Launch {
                            program: Some(program),
                            tasks,
                            first_open,
                        },
                } if self.takes_pieces && is_large(&program) => {
                    let is_new = !is_same(&self.sent, &program);
                    if is_new {
                        messages.extend(pieces(self.encodings.of(&program)));
                        self.sent = Arc::downgrade(&program);
                    }
                    messages.push(ToAgent::LaunchSentProgram {
                        grant,
                        tasks,
                        first_open,
                    });
                    if is_new {
                        break;
                    }
                }
                message => messages.push(message),
            }
        }
        messages
    }
}

fn pieces(program: Bytes) -> impl Iterator<Item = ToAgent> {
    (0..program.len()).step_by(PIECE_BYTES).map(move |start| {
        let end = program.len().min(start + PIECE_BYTES);
        ToAgent::ProgramPiece {
            bytes: program.slice(start..end),
            is_last: end == program.len(),
        }
    })
}
