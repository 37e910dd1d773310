//! The one renderer: lines and tables, and where they go.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use anstream::{AutoStream, ColorChoice};
use anstyle::{AnsiColor, Style};
use terminal_size::{Height, Width, terminal_size_of};
use unicode_width::UnicodeWidthStr;

use crate::error::{Error, Result, error};
use crate::sync::lock;
use crate::tensor::TensorInfo;
use crate::text::{escape, escape_in_strings};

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
/// On a terminal, tables wrap to its width and have colour unless `NO_COLOR` is set. Anywhere else
/// they are plain, with one line to a row. Keys are never cut.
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

/// What the place where text goes can show.
#[derive(Clone, Copy)]
struct Screen {
    width: usize,
    has_colour: bool,
}

impl Screen {
    const PLAIN: Self = Self {
        width: usize::MAX,
        has_colour: false,
    };

    fn new(size: Option<(Width, Height)>, colour: ColorChoice) -> Self {
        Self {
            width: size.map_or(usize::MAX, |(Width(width), _)| width.into()),
            has_colour: colour != ColorChoice::Never,
        }
    }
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

    /// Writes a report as JSON that is safe to show on a terminal.
    pub fn show_json(&self, report: &impl serde::Serialize) -> Result<()> {
        let json = serde_json::to_string_pretty(report)
            .map_err(|cause| error!(Usage, "cannot write JSON: {cause}").caused_by(cause))?;
        self.send(|_| format!("{}\n", escape_in_strings(&json)))
    }

    pub(crate) fn write(&self, page: &Page) -> Result<()> {
        self.send(|screen| page.render(screen))
    }

    fn send(&self, render: impl FnOnce(Screen) -> String) -> Result<()> {
        let send = |writer: &mut dyn Write, screen| {
            writer.write_all(render(screen).as_bytes())?;
            writer.flush()
        };
        let outcome = match &self.0 {
            Destination::Stderr => {
                let screen = Screen::new(
                    terminal_size_of(io::stderr()),
                    AutoStream::choice(&io::stderr()),
                );
                send(&mut anstream::stderr(), screen)
            }
            Destination::Stdout => {
                let screen = Screen::new(
                    terminal_size_of(io::stdout()),
                    AutoStream::choice(&io::stdout()),
                );
                send(&mut anstream::stdout(), screen)
            }
            Destination::Writer(writer) => send(&mut *lock(writer), Screen::PLAIN),
        };
        match outcome {
            Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
                Err(error!(Io, "cannot write the output: {cause}").caused_by(cause))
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
        let has_text = |column: usize| {
            rows.iter()
                .any(|row| row.get(column).is_some_and(|cell| !cell.text.is_empty()))
        };
        let is_used: Vec<_> = (0..columns).map(has_text).collect();
        if !rows.is_empty() && !headings.is_empty() {
            rows.insert(
                0,
                headings
                    .iter()
                    .map(|heading| Cell::heading(heading))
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

    fn render(&self, screen: Screen) -> String {
        let mut text = String::new();
        for table in self.0.iter().filter(|table| !table.is_empty()) {
            let widths = column_widths(table);
            let lines = wrap(&widths, &table[0], screen.width);
            for row in table {
                for columns in &lines {
                    let cells = row
                        .get(columns.start..columns.end.min(row.len()))
                        .unwrap_or_default();
                    let is_first_line = columns.start == 0;
                    if is_first_line || cells.iter().any(|cell| !cell.text.is_empty()) {
                        let indent = if is_first_line { 0 } else { GUTTER };
                        write_line(
                            &mut text,
                            cells,
                            &widths[columns.clone()],
                            indent,
                            screen.has_colour,
                        );
                    }
                }
            }
        }
        text
    }
}

fn column_widths(table: &Table) -> Vec<usize> {
    let mut widths = vec![0; table.iter().map(Vec::len).max().unwrap_or(0)];
    for row in table {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.text.width().min(WIDEST_COLUMN).max(*width);
        }
    }
    widths
}

/// The columns on each line of a row.
fn wrap(widths: &[usize], headings: &[Cell], limit: usize) -> Vec<Range<usize>> {
    let fits = |columns: Range<usize>| {
        let indent = if columns.start == 0 { 0 } else { GUTTER };
        let gutters = GUTTER * (columns.len() - 1);
        indent + gutters + widths[columns].iter().sum::<usize>() <= limit
    };
    let starts_half = |column: usize| headings.get(column).is_some_and(|cell| cell.starts_half);
    let mut lines = Vec::new();
    let mut start = 0;
    for column in 1..widths.len() {
        // The second half of a row moves as a whole, and its arrow is never left alone.
        let end = if starts_half(column) {
            widths.len()
        } else {
            column + 1
        };
        if !starts_half(column - 1) && !fits(start..end) {
            lines.push(start..column);
            start = column;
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
        f.write_str(self.render(Screen::PLAIN).trim_end_matches('\n'))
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

    fn heading(text: &str) -> Self {
        Self {
            starts_half: matches!(text, "→" | "←"),
            ..Self::dim(text)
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

    /// A tensor's key, shape and dtype.
    pub(crate) fn of_tensor(info: &TensorInfo) -> [Self; 3] {
        [
            (&info.key).into(),
            Self::shape(&info.shape),
            info.dtype.into(),
        ]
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
