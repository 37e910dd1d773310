//! The one renderer: lines and tables, and where they go.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use anstyle::{AnsiColor, Style};
use unicode_width::UnicodeWidthStr;

use crate::error::{Error, Result, error};
use crate::read::lock;
use crate::text::escape;

/// A longer cell overflows its column, so that one huge key does not pad every row.
const WIDEST_COLUMN: usize = 100;
const GUTTER: usize = 2;

/// A report that an [`Output`] can lay out. Each also implements `Display`, as plain text.
pub trait Render {
    #[doc(hidden)]
    fn page(&self) -> Page;
}

/// Where reports, the debug print and printed tensors go.
///
/// On a terminal, tables wrap to its width and have colour unless `NO_COLOR` is set. Anywhere else they are plain, with
/// one line to a row. Keys are never cut.
#[derive(Clone, Default)]
pub struct Output(Destination);

#[derive(Clone, Default)]
enum Destination {
    #[default]
    Stderr,
    Stdout,
    Writer(Arc<Mutex<Box<dyn Write + Send>>>),
}

#[derive(Default)]
pub struct Page(Vec<Table>);

/// A line is a table of one cell.
type Table = Vec<Vec<Cell>>;

#[derive(Clone, Default)]
pub struct Cell {
    text: String,
    style: Style,
    /// Where a row breaks first, if it must.
    starts_half: bool,
}

impl Output {
    /// Standard error, which is the default.
    pub fn stderr() -> Self {
        Self(Destination::Stderr)
    }

    /// Standard output.
    pub fn stdout() -> Self {
        Self(Destination::Stdout)
    }

    /// A file, or any other writer.
    pub fn writer(writer: impl Write + Send + 'static) -> Self {
        Self(Destination::Writer(Arc::new(Mutex::new(Box::new(writer)))))
    }

    /// Writes a report. A closed pipe is no error, since its reader has seen enough.
    pub fn show(&self, report: &impl Render) -> Result<()> {
        self.write(&report.page())
    }

    pub(crate) fn write(&self, page: &Page) -> Result<()> {
        use terminal_size::terminal_size_of;
        let send = |writer: &mut dyn Write, size: Option<(terminal_size::Width, _)>, has_colour| {
            let text = page.render(size.map(|(width, _)| width.0.into()), has_colour);
            writer
                .write_all(text.as_bytes())
                .and_then(|()| writer.flush())
        };
        let has_colour = |choice| choice != anstream::ColorChoice::Never;
        let outcome = match &self.0 {
            Destination::Stderr => {
                let choice = anstream::AutoStream::choice(&io::stderr());
                send(
                    &mut anstream::stderr(),
                    terminal_size_of(io::stderr()),
                    has_colour(choice),
                )
            }
            Destination::Stdout => {
                let choice = anstream::AutoStream::choice(&io::stdout());
                send(
                    &mut anstream::stdout(),
                    terminal_size_of(io::stdout()),
                    has_colour(choice),
                )
            }
            Destination::Writer(writer) => send(&mut *lock(writer), None, false),
        };
        match outcome {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                Err(error!(Io, "cannot write the output: {error}"))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Output").finish_non_exhaustive()
    }
}

impl Page {
    pub(crate) fn line(&mut self, cell: impl Into<Cell>) {
        self.0.push(vec![vec![cell.into()]]);
    }

    /// Columns with nothing in them are left out, and so is a table without rows.
    pub(crate) fn table(&mut self, headings: &[&str], rows: impl IntoIterator<Item = Vec<Cell>>) {
        let mut rows: Table = rows.into_iter().collect();
        let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
        let is_used: Vec<_> = (0..columns)
            .map(|i| {
                rows.iter()
                    .any(|row| row.get(i).is_some_and(|cell| !cell.text.is_empty()))
            })
            .collect();
        if !rows.is_empty() && !headings.is_empty() {
            rows.insert(
                0,
                headings
                    .iter()
                    .map(|heading| Cell {
                        starts_half: matches!(*heading, "→" | "←"),
                        ..Cell::dim(heading)
                    })
                    .collect(),
            );
        }
        for row in &mut rows {
            let mut is_used = is_used.iter();
            row.retain(|_| is_used.next() == Some(&true));
        }
        self.0.push(rows);
    }

    pub(crate) fn to_misfit(&self) -> Error {
        let text = self.to_string();
        let mut lines = text.lines();
        error!(Misfit, "{}", lines.next().unwrap_or_default()).with_lines(lines)
    }

    fn render(&self, terminal_width: Option<usize>, has_colour: bool) -> String {
        let mut text = String::new();
        for table in &self.0 {
            let mut widths = vec![0; table.iter().map(Vec::len).max().unwrap_or(0)];
            for row in table {
                widths.iter_mut().zip(row).for_each(|(width, cell)| {
                    *width = cell.text.width().min(WIDEST_COLUMN).max(*width)
                });
            }
            let lines = table
                .first()
                .map(|first| wrap(&widths, first, terminal_width.unwrap_or(usize::MAX)))
                .unwrap_or_default();
            for row in table {
                for columns in &lines {
                    let cells = row
                        .get(columns.start..columns.end.min(row.len()))
                        .unwrap_or_default();
                    if columns.start == 0 || cells.iter().any(|cell| !cell.text.is_empty()) {
                        write_line(
                            &mut text,
                            cells,
                            &widths[columns.clone()],
                            if columns.start == 0 { 0 } else { GUTTER },
                            has_colour,
                        );
                    }
                }
            }
        }
        text
    }
}

/// The columns on each line of a row.
fn wrap(widths: &[usize], first_row: &[Cell], limit: usize) -> Vec<std::ops::Range<usize>> {
    let fits = |columns: std::ops::Range<usize>| {
        widths[columns.clone()]
            .iter()
            .map(|width| width + GUTTER)
            .sum::<usize>()
            - if columns.start == 0 { GUTTER } else { 0 }
            <= limit
    };
    let (mut lines, mut start) = (Vec::new(), 0);
    for column in 1..widths.len() {
        let starts_half =
            |column: usize| first_row.get(column).is_some_and(|cell| cell.starts_half);
        if !starts_half(column - 1)
            && !fits(
                start..if starts_half(column) {
                    widths.len()
                } else {
                    column + 1
                },
            )
        {
            lines.push(std::mem::replace(&mut start, column)..column);
        }
    }
    lines.push(start..widths.len());
    lines
}

fn write_line(
    text: &mut String,
    cells: &[Cell],
    widths: &[usize],
    mut padding: usize,
    has_colour: bool,
) {
    for (cell, width) in cells.iter().zip(widths) {
        if !cell.text.is_empty() {
            text.extend(std::iter::repeat_n(' ', std::mem::take(&mut padding)));
            let style = if has_colour { cell.style } else { Style::new() };
            write!(text, "{style}{}{style:#}", cell.text).expect("a String accepts any text");
        }
        padding += width.saturating_sub(cell.text.width()) + GUTTER;
    }
    text.push('\n');
}

impl Display for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.render(None, false).trim_end_matches('\n'))
    }
}

impl Cell {
    fn styled(text: impl Display, style: Style) -> Self {
        Self {
            text: escape(&text.to_string()).into_owned(),
            style,
            starts_half: false,
        }
    }

    pub(crate) fn strong(text: impl Display) -> Self {
        Self::styled(text, Style::new().bold())
    }

    pub(crate) fn dim(text: impl Display) -> Self {
        Self::styled(text, Style::new().dimmed())
    }

    pub(crate) fn good(text: impl Display) -> Self {
        Self::styled(text, AnsiColor::Green.on_default())
    }

    pub(crate) fn warning(text: impl Display) -> Self {
        Self::styled(text, AnsiColor::Yellow.on_default())
    }

    pub(crate) fn bad(text: impl Display) -> Self {
        Self::styled(text, AnsiColor::Red.on_default())
    }

    pub(crate) fn shape(shape: &[usize]) -> Self {
        format!("{shape:?}").into()
    }
}

impl<T: Display> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::styled(text, Style::new())
    }
}

/// Implements `Display` as the plain page.
macro_rules! display_as_page {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(&$crate::report::page::Render::page(self), f)
            }
        }
    };
}
pub(crate) use display_as_page;
