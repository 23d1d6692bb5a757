//! Slurm's accounting, as `sacct --parsable2` or `--parsable` prints it.

use std::borrow::Cow;

use weir_protocol::Error;

use super::jobs::{Jobs, Row};
use super::sacct_columns::{Column, Columns, DUMP_HINT, XDMOD_HEADER, header_separator};
use super::tres::{self, Tres};
use super::{GroupBy, bad_value, sacct_values as values};

pub struct Reader {
    group_by: GroupBy,
    /// The jobs will run on nodes, so what they had of each resource is read too.
    reads_resources: bool,
    columns: Option<Columns>,
}

impl Reader {
    pub fn new(group_by: GroupBy, reads_resources: bool) -> Self {
        Self {
            group_by,
            reads_resources,
            columns: None,
        }
    }

    /// Whether a line has all the columns. A job's name may come first, and start as a comment
    /// does.
    pub fn could_be_row(&self, line: &str) -> bool {
        self.columns
            .as_ref()
            .is_some_and(|columns| columns.split(line).len() >= columns.count)
    }

    pub fn read_line(&mut self, line: &str, jobs: &mut Jobs) -> Result<(), Error> {
        let outcome = self
            .columns
            .as_ref()
            .map(|columns| read_row(line, columns, jobs));
        if outcome == Some(Ok(())) {
            return Ok(());
        }
        // Dumps that were joined have a header each.
        if let Some(separator) =
            header_separator(line).filter(|&found| found != ' ' || !line.contains('|'))
        {
            self.columns = Some(Columns::from_header(
                line,
                separator,
                self.group_by,
                self.reads_resources,
            )?);
            return Ok(());
        }
        outcome.unwrap_or_else(|| self.start_without_header(line, jobs))
    }

    fn start_without_header(&mut self, line: &str, jobs: &mut Jobs) -> Result<(), Error> {
        let columns = self.columns.insert(Columns::from_header(
            XDMOD_HEADER,
            '|',
            self.group_by,
            self.reads_resources,
        )?);
        read_row(line, columns, jobs).map_err(|error| {
            let message = format!(
                "there is no header, so Open XDMoD's columns are assumed, but {}",
                error.message
            );
            Error {
                message,
                hint: format!("leave out --noheader, or {DUMP_HINT}"),
                ..error
            }
        })
    }
}

fn read_row(line: &str, columns: &Columns, jobs: &mut Jobs) -> Result<(), Error> {
    let cells = columns.split(line);
    // Any cells beyond the columns come from bars in free text.
    let row = match cells.len().checked_sub(columns.count) {
        Some(0) => row(columns, |place| &cells[place])?,
        Some(bars) if columns.separator == '|' && !columns.free_text.is_empty() => {
            row_with_bars(columns, &cells, bars)?
        }
        _ => {
            let message = format!(
                "the row has {} fields where {} are expected",
                cells.len(),
                columns.count
            );
            return Err(Error::invalid(
                message,
                format!("correct or remove the line, or {DUMP_HINT}"),
            ));
        }
    };
    match row {
        Some(row) => jobs.add(&row)?,
        None => jobs.skip("a step of a job"),
    }
    Ok(())
}

/// Tries each column of free text as the one with the bars, and takes the row if it can be read in
/// one way only.
fn row_with_bars<'a>(
    columns: &Columns,
    cells: &'a [Cow<str>],
    bars: usize,
) -> Result<Option<Row<'a>>, Error> {
    let reading = |&wide: &usize| {
        row(columns, |place| {
            &cells[if place > wide { place + bars } else { place }]
        })
    };
    let mut sound = columns.free_text.iter().map(reading).filter_map(Result::ok);
    match sound.next() {
        None => reading(&columns.free_text[0]),
        Some(first) if sound.all(|other| other == first) => Ok(first),
        Some(_) => Err(Error::invalid(
            "more than one column could hold the row's extra `|`",
            DUMP_HINT,
        )),
    }
}

/// Reads a row's cells. Returns `None` for a step, which its job's own row covers.
fn row<'a>(
    columns: &Columns,
    cell_at: impl Fn(usize) -> &'a str,
) -> Result<Option<Row<'a>>, Error> {
    let cell = |(place, name): Column| (name, cell_at(place).trim());
    let text = |column: Option<Column>| {
        column
            .map(|column| cell(column).1)
            .filter(|text| !text.is_empty())
    };
    let id = values::job_id(cell(columns.id))?;
    if id.contains('.') {
        return Ok(None);
    }
    let read_tres =
        |column: Option<Column>| column.map(|column| Tres::parse(cell(column))).transpose();
    let requested = read_tres(columns.requested)?;
    let mut tres = match columns
        .allocated
        .filter(|&column| !cell(column).1.is_empty())
    {
        // A job that named no type of GPU may have any, whatever it got.
        Some(column) => {
            let allocated = Tres::parse(cell(column))?;
            Tres {
                gpu_type: requested.map_or(allocated.gpu_type, |it| it.gpu_type),
                ..allocated
            }
        }
        None => requested.unwrap_or_default(),
    };
    if let Some(count) = text(columns.nodes).filter(|_| tres.nodes.is_none()) {
        // A job that never started shows the range that it asked for.
        let least = count.split('-').next().unwrap_or_default();
        let bad = || bad_value("NNodes", count, "a count of nodes", "write it in digits");
        tres.nodes = Some(tres::number(least, 1.0).ok_or_else(bad)?);
    }
    Ok(Some(Row {
        tres,
        partition: text(columns.partition).unwrap_or_default(),
        id,
        submitted: values::instant(cell(columns.submit))?,
        started: columns
            .start
            .map_or(Ok(None), |column| values::instant(cell(column)))?,
        runs: values::span(cell(columns.elapsed))?.unwrap_or(0.0),
        cpus: values::cpus(cell(columns.cpus))?,
        time_asked: columns
            .limit
            .map_or(Ok(None), |column| values::span(cell(column)))?,
        user: text(columns.user).unwrap_or_default(),
        group: text(columns.account)
            .or(text(columns.group))
            .unwrap_or_default(),
    }))
}
