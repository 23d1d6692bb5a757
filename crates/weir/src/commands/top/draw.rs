//! One screen of `weir top`.

use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Paragraph, Row, Table};
use weir_protocol::describe::{elapsed, progress};
use weir_protocol::text::printable;
use weir_protocol::units::show_amount;
use weir_protocol::{NodeState, State};

use super::{JOBS_SHOWN, Place, Sight};
use crate::commands::groups::{LEGEND, bar};
use crate::commands::nodes::held_of_offered;

struct List {
    title: String,
    columns: Vec<(&'static str, Constraint)>,
    rows: Vec<Row<'static>>,
    if_empty: &'static str,
}

fn text(text: &str) -> Line<'static> {
    printable(text).into_owned().into()
}

fn sharing(sight: &Sight) -> List {
    let mut rows = Vec::new();
    for (resource, capacity) in sight.capacity.in_order() {
        for group in sight
            .groups
            .iter()
            .filter(|group| group.demand.get(resource) > 0)
        {
            let amounts =
                [&group.demand, &group.quota, &group.held].map(|amounts| amounts.get(resource));
            let cell = |cell: char| {
                Span::from(cell.to_string()).fg(match cell {
                    '▓' => Color::Yellow,
                    '█' | '▒' => Color::Blue,
                    _ => Color::DarkGray,
                })
            };
            let bar: Line = bar(amounts[0], amounts[1], amounts[2], capacity)
                .chars()
                .map(cell)
                .collect();
            let figures = amounts.map(|amount| text(&show_amount(resource, amount)));
            rows.push(Row::new(
                [text(resource), text(&group.name)]
                    .into_iter()
                    .chain(figures)
                    .chain([bar]),
            ));
        }
    }
    let columns = vec![
        ("RESOURCE", Length(8)),
        ("GROUP", Fill(1)),
        ("DEMAND", Length(8)),
        ("QUOTA", Length(8)),
        ("HELD", Length(8)),
        ("OF THE CLUSTER", Length(24)),
    ];
    List {
        title: format!("Sharing   {LEGEND}"),
        columns,
        rows,
        if_empty: "Nobody is asking for anything.",
    }
}

fn jobs(sight: &Sight) -> List {
    let rows = sight.jobs.iter().map(|job| {
        let state = text(job.state.name()).fg(if job.state == State::Running {
            Color::Green
        } else {
            Color::Yellow
        });
        let (tasks, time, reason) = (
            progress(job),
            elapsed(job.since, None),
            job.reason.as_ref().map_or("", |reason| &reason.message),
        );
        Row::new([
            text(&job.id.to_string()),
            text(&job.name),
            text(&job.user),
            text(&job.group),
            state,
            text(&tasks),
            text(&time),
            text(reason),
        ])
    });
    let columns = vec![
        ("ID", Length(8)),
        ("NAME", Fill(2)),
        ("USER", Fill(2)),
        ("GROUP", Fill(2)),
        ("STATE", Length(7)),
        ("TASKS", Fill(4)),
        ("TIME", Length(7)),
        ("REASON", Fill(5)),
    ];
    let title = if sight.jobs.len() < JOBS_SHOWN {
        "Jobs".into()
    } else {
        format!("The newest {JOBS_SHOWN} jobs")
    };
    List {
        title,
        columns,
        rows: rows.collect(),
        if_empty: "No job is waiting or running.",
    }
}

fn nodes(sight: &Sight) -> List {
    let mut nodes: Vec<_> = sight.nodes.iter().collect();
    nodes.sort_by_key(|node| node.state == NodeState::Up);
    let rows = nodes.into_iter().map(|node| {
        let state = text(node.state.name()).fg(if node.state == NodeState::Up {
            Color::Green
        } else {
            Color::Red
        });
        Row::new([
            text(&node.name),
            state,
            text(&held_of_offered(node)),
            text(node.reason.as_deref().unwrap_or_default()),
        ])
    });
    let columns = vec![
        ("NODE", Fill(1)),
        ("STATE", Length(9)),
        ("HELD/OFFERED", Fill(3)),
        ("NOTE", Fill(1)),
    ];
    List {
        title: "Nodes".into(),
        columns,
        rows: rows.collect(),
        if_empty: "No nodes yet. `weir token join` prints the line that adds one.",
    }
}

fn headline(sight: &Sight) -> Line<'static> {
    if let Some(trouble) = &sight.trouble {
        return text(&format!("Out of date: {trouble}. Trying again."))
            .red()
            .bold();
    }
    let up = sight
        .nodes
        .iter()
        .filter(|node| node.state == NodeState::Up)
        .count();
    let held = |name| sight.nodes.iter().map(|node| node.held.get(name)).sum();
    let each = sight.capacity.in_order().into_iter().map(|(name, all)| {
        format!(
            "   {name} {}/{}",
            show_amount(name, held(name)),
            show_amount(name, all)
        )
    });
    text(&format!(
        "weir   {up} of {} nodes up{}",
        sight.nodes.len(),
        each.collect::<String>()
    ))
    .bold()
}

pub fn draw(frame: &mut Frame, sight: &Sight, place: &mut Place) {
    let lists = [sharing(sight), jobs(sight), nodes(sight)];
    let height = |list: &List, part: u16| {
        Length((list.rows.len().clamp(1, 999) as u16 + 2).min((frame.area().height / part).max(3)))
    };
    let [top, areas @ .., keys] = Layout::vertical([
        Length(1),
        height(&lists[0], 2),
        Fill(1),
        height(&lists[2], 5),
        Length(1),
    ])
    .areas::<5>(frame.area());
    frame.render_widget(headline(sight), top);
    frame.render_widget(text("Tab next list   ↑↓ scroll   q quit").dim(), keys);
    for (number, (list, area)) in lists.into_iter().zip(areas).enumerate() {
        let edge = if number == place.list {
            Style::new().cyan()
        } else {
            Style::new().dim()
        };
        let block = Block::new()
            .borders(Borders::TOP)
            .border_style(edge)
            .title(format!("{} ", list.title));
        if list.rows.is_empty() {
            frame.render_widget(Paragraph::new(list.if_empty).block(block), area);
            continue;
        }
        let offset = &mut place.offsets[number];
        *offset = (*offset).min(
            list.rows
                .len()
                .saturating_sub(area.height.saturating_sub(2).into()),
        );
        let (headings, widths): (Vec<_>, Vec<_>) = list.columns.into_iter().unzip();
        frame.render_widget(
            Table::new(list.rows.into_iter().skip(*offset), widths)
                .header(Row::new(headings).bold())
                .block(block),
            area,
        );
    }
}
