mod draw;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use weir_client::Client;
use weir_console::failure::Outcome;
use weir_protocol::{Brief, Code, Error, Group, JobFilter, Node, Resources};

const JOBS_SHOWN: usize = 200;
const PATIENCE: Duration = Duration::from_secs(5);

/// Watch the sharing, the jobs and the nodes in the terminal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  weir top                  Tab moves between the lists, the arrows scroll, and q quits")]
pub struct Top {}

#[derive(Default)]
struct Sight {
    capacity: Resources,
    groups: Vec<Group>,
    jobs: Vec<Brief>,
    nodes: Vec<Node>,
    /// Why it is out of date.
    trouble: Option<String>,
}

/// Which of the three lists has the keys, and how far each is scrolled.
#[derive(Default)]
struct Place {
    list: usize,
    offsets: [usize; 3],
}

async fn look(client: &mut Client) -> Result<Sight, Error> {
    let filter = JobFilter {
        ended: Some(false),
        within: Some(0),
        limit: Some(JOBS_SHOWN),
        ..JobFilter::default()
    };
    let look = async {
        let (capacity, groups, nodes) = (
            client.cluster().await?.capacity,
            client.groups().await?,
            client.nodes().await?,
        );
        Ok(Sight {
            capacity,
            groups,
            nodes,
            jobs: client.briefs(&filter, |job| job).await?,
            trouble: None,
        })
    };
    tokio::time::timeout(PATIENCE, look)
        .await
        .unwrap_or_else(|_| {
            Err(Error::new(
                Code::Unavailable,
                "the manager does not answer",
                "try again",
            ))
        })
}

async fn keep_looking(mut client: Client, sights: watch::Sender<Sight>) {
    let mut took = Duration::ZERO;
    loop {
        // A large cluster is asked less often.
        tokio::time::sleep((took * 20).clamp(Duration::from_secs(1), PATIENCE)).await;
        let began = Instant::now();
        match look(&mut client).await {
            Ok(sight) => _ = sights.send_replace(sight),
            Err(error) => sights.send_modify(|sight| sight.trouble = Some(error.message)),
        }
        took = began.elapsed();
    }
}

impl Top {
    pub async fn run(self, mut client: Client) -> Outcome {
        if !std::io::stdout().is_terminal() {
            return Err(Error::invalid(
                "`weir top` needs a terminal",
                "use `weir groups`, `weir jobs` and `weir nodes`",
            )
            .into());
        }
        let (sender, sights) = watch::channel(look(&mut client).await?);
        tokio::task::spawn_local(keep_looking(client, sender));
        let outcome = show(&mut ratatui::try_init()?, sights).await;
        ratatui::try_restore()?;
        outcome
    }
}

async fn show(terminal: &mut DefaultTerminal, mut sights: watch::Receiver<Sight>) -> Outcome {
    let ((sender, mut events), mut place) = (mpsc::channel(16), Place::default());
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    let mut terminate = signal(SignalKind::terminate())?;
    loop {
        terminal.draw(|frame| draw::draw(frame, &sights.borrow(), &mut place))?;
        let key = tokio::select! {
            event = events.recv() => match event {
                Some(Event::Key(key)) => key,
                Some(_) => continue,
                None => return Ok(0),
            },
            _ = sights.changed() => continue,
            _ = terminate.recv() => return Ok(0),
        };
        let offset = &mut place.offsets[place.list];
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(0),
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Ok(0),
            KeyCode::Tab => place.list = (place.list + 1) % 3,
            KeyCode::BackTab => place.list = (place.list + 2) % 3,
            KeyCode::Down | KeyCode::Char('j') => *offset += 1,
            KeyCode::Up | KeyCode::Char('k') => *offset = offset.saturating_sub(1),
            KeyCode::PageDown => *offset += 10,
            KeyCode::PageUp => *offset = offset.saturating_sub(10),
            KeyCode::Home => *offset = 0,
            _ => {}
        }
    }
}
