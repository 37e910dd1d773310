//! Printing any tensor.

use crate::error::{Error, Result};
use crate::opened::RecordTensor;
use crate::read::stats::summarize;
use crate::report::page::{Cell, Output, Page};
use crate::tensor::{DType, Tensor};

/// A tensor that can be printed: a record's, Burn's or Candle's.
pub trait AnyTensor {
    #[doc(hidden)]
    fn describe(&self) -> Result<Description>;

    #[doc(hidden)]
    fn values(&self) -> Result<Values>;
}

/// A Burn or Candle tensor, which can also be made from a record's.
pub trait FrameworkTensor: AnyTensor + Sized {
    /// The framework's device.
    type Device;

    #[doc(hidden)]
    fn from_record(tensor: RecordTensor<'_>, device: &Self::Device) -> Result<Self>;

    /// Other values of the same shape, in this tensor's dtype and on its device.
    #[doc(hidden)]
    fn like(&self, tensor: RecordTensor<'_>) -> Result<Self>;
}

pub struct Description {
    pub(crate) key: Option<String>,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) device: Option<String>,
}

/// Keeps the crate's own tensor type out of the public traits.
pub struct Values(pub(crate) Tensor);

/// Prints a tensor's name, shape, dtype, device and values to stderr.
pub fn print_tensor(tensor: &impl AnyTensor) {
    let printer = Printer::new();
    if let Err(error) = printer.print(tensor) {
        let mut page = Page::default();
        page.line(Cell::bad(error));
        printer.output.write(&page).ok();
    }
}

/// Prints tensors, with a name, an element limit and a destination.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Printer {
    name: Option<String>,
    limit: Option<usize>,
    output: Output,
}

impl Printer {
    /// A printer to stderr.
    pub fn new() -> Self {
        Self::default()
    }

    /// Puts a name before everything that it prints.
    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self {
            name: Some(name.into()),
            ..self
        }
    }

    /// Elides tensors of more elements than this, to the three at each end of each dimension. The
    /// default is 1,000. A lower limit keeps fewer where three would exceed it.
    pub fn with_limit(self, elements: usize) -> Self {
        Self {
            limit: Some(elements),
            ..self
        }
    }

    /// Prints somewhere else.
    pub fn with_output(self, output: Output) -> Self {
        Self { output, ..self }
    }

    /// Prints name, shape, dtype, device and values.
    pub fn print(&self, tensor: &impl AnyTensor) -> Result<()> {
        let description = tensor.describe()?;
        let lines = super::values::lines(
            description.label(),
            &tensor.values()?.0,
            self.limit.unwrap_or(super::values::DEFAULT_LIMIT),
        )?;
        let mut page = self.heading(description, Cell::default());
        lines.into_iter().for_each(|line| page.line(line));
        self.output.write(&page)
    }

    /// [`print`](Self::print) for each of a record's tensors. From a server, their values are fetched
    /// together.
    pub fn print_all(&self, tensors: &[RecordTensor<'_>]) -> Result<()> {
        const FETCHED_TOGETHER: usize = 256;
        let limit = self.limit.unwrap_or(super::values::DEFAULT_LIMIT);
        for batch in tensors.chunks(FETCHED_TOGETHER) {
            super::values::fetch_shown(batch.iter().map(|tensor| &tensor.entry.tensor), limit);
            batch.iter().try_for_each(|tensor| self.print(tensor))?;
        }
        Ok(())
    }

    /// Prints name, shape, dtype and device, without reading any value.
    pub fn print_metadata(&self, tensor: &impl AnyTensor) -> Result<()> {
        self.output
            .write(&self.heading(tensor.describe()?, Cell::default()))
    }

    /// Prints one line: the metadata, a histogram, the range, mean and standard deviation, and
    /// flags for NaN, infinities and all zeros.
    pub fn print_summary(&self, tensor: &impl AnyTensor) -> Result<()> {
        let description = tensor.describe()?;
        let stats = summarize(&[(description.label(), &tensor.values()?.0)], None)?;
        self.output
            .write(&self.heading(description, stats[0].cell()))
    }

    fn heading(
        &self,
        Description {
            key,
            shape,
            dtype,
            device,
        }: Description,
        last: Cell,
    ) -> Page {
        let name = crate::text::join(self.name.iter().chain(&key), ": ");
        let mut page = Page::default();
        page.table(
            &[],
            [vec![
                Cell::strong(name),
                Cell::shape(&shape),
                dtype.into(),
                device.unwrap_or_default().into(),
                last,
            ]],
        );
        page
    }
}

impl Description {
    fn label(&self) -> &str {
        self.key.as_deref().unwrap_or("the tensor")
    }
}

impl RecordTensor<'_> {
    /// Reads it as a Burn or Candle tensor. Floats and integers take the types that a load would
    /// give them; Candle's floats keep their own.
    pub fn to_tensor<T: FrameworkTensor>(&self, device: &T::Device) -> Result<T> {
        T::from_record(*self, device)
    }
}

impl AnyTensor for RecordTensor<'_> {
    fn describe(&self) -> Result<Description> {
        Ok(Description {
            key: Some(self.key().into()),
            shape: self.shape().into(),
            dtype: self.dtype(),
            device: self.device().map(String::from),
        })
    }

    fn values(&self) -> Result<Values> {
        let in_source = |error: Error| self.source.error(error);
        self.source
            .admit([(self.key(), &self.entry.tensor)])
            .map_err(in_source)?;
        Ok(Values(self.entry.tensor.clone()))
    }
}
