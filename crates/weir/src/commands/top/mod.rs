mod draw;
mod snapshot;

use std::io::IsTerminal;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::Error;

use self::draw::{LISTS, View};
use self::snapshot::{Snapshot, fetch, keep_fetching};

/// How far Page Up and Page Down scroll, which is about the height of one list.
const PAGE_ROWS: usize = 10;
/// Keys that wait while a screen is drawn. Beyond this many they wait in the terminal.
const MAX_QUEUED_EVENTS: usize = 16;

/// Watch the sharing, the jobs and the nodes in the terminal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir top                  Tab moves between the lists, the arrows scroll, and q quits")]
pub struct Top {}

impl Top {
    pub async fn run(self, mut client: Client) -> Outcome {
        if !std::io::stdout().is_terminal() {
            let hint = "use `weir groups`, `weir jobs` and `weir nodes`";
            return Err(Error::invalid("`weir top` needs a terminal", hint).into());
        }
        let (sender, snapshots) = watch::channel(fetch(&mut client).await?);
        tokio::task::spawn_local(keep_fetching(client, sender));
        let outcome = show(&mut ratatui::try_init()?, snapshots).await;
        ratatui::try_restore()?;
        outcome
    }
}

async fn show(terminal: &mut DefaultTerminal, mut snapshots: watch::Receiver<Snapshot>) -> Outcome {
    let (sender, mut events) = mpsc::channel(MAX_QUEUED_EVENTS);
    std::thread::spawn(move || {
        while let Ok(event) = event::read() {
            if sender.blocking_send(event).is_err() {
                return;
            }
        }
    });
    let mut view = View::default();
    let mut terminate = signal(SignalKind::terminate())?;
    loop {
        terminal.draw(|frame| draw::draw(frame, &snapshots.borrow(), &mut view))?;
        let key = tokio::select! {
            event = events.recv() => match event {
                Some(Event::Key(key)) => key,
                Some(_) => continue,
                None => return Ok(0),
            },
            _ = snapshots.changed() => continue,
            _ = terminate.recv() => return Ok(0),
        };
        let offset = &mut view.offsets[view.focus];
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(0),
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(0),
            KeyCode::Tab => view.focus = (view.focus + 1) % LISTS,
            KeyCode::BackTab => view.focus = (view.focus + LISTS - 1) % LISTS,
            KeyCode::Down | KeyCode::Char('j') => *offset += 1,
            KeyCode::Up | KeyCode::Char('k') => *offset = offset.saturating_sub(1),
            KeyCode::PageDown => *offset += PAGE_ROWS,
            KeyCode::PageUp => *offset = offset.saturating_sub(PAGE_ROWS),
            KeyCode::Home => *offset = 0,
            _ => {}
        }
    }
}
