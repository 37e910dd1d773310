//! Calls a model's builder, and tells its own errors from our refusals, even if it unwraps them.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Once};

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::tensors::from_candle;
use crate::error::Result;
use crate::plan::{self, Binding, Slot, TargetKind};
use crate::rewrite::parametrization::Parts;
use crate::rewrite::{Rewriter, Statement, Table};
use crate::tensor::Dims;

/// Starts the errors that a builder gets from us. A number and `:` follow.
const REFUSAL: &str = "pytorch-record refusal ";

pub struct Builder<F> {
    pub build: F,
    pub dtype: DType,
    pub device: Device,
}

pub enum Outcome<T> {
    Built(T),
    /// It passed on the refusal of this number.
    Refused(usize),
    Failed(candle_core::Error),
    Panicked(Box<dyn std::any::Any + Send>),
}

/// One request of a builder.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Ask {
    pub key: String,
    /// `None` takes any.
    pub shape: Option<Dims>,
    pub dtype: DType,
    pub device: candle_core::DeviceLocation,
}

/// What answers a builder's requests.
pub trait Server: Send + Sync + 'static {
    fn serve(&self, ask: Ask, init: Init, device: &Device) -> candle_core::Result<Tensor>;

    fn contains(&self, key: &str) -> bool;
}

struct Backend<S>(Arc<S>);

impl<T, F: FnMut(VarBuilder<'static>) -> candle_core::Result<T>> Builder<F> {
    pub fn run(&mut self, server: &Arc<impl Server>) -> Outcome<T> {
        let backend = Box::new(Backend(server.clone()));
        let variables = VarBuilder::from_backend(backend, self.dtype, self.device.clone());
        match panic::catch_unwind(AssertUnwindSafe(|| (self.build)(variables))) {
            Ok(Ok(model)) => Outcome::Built(model),
            Ok(Err(error)) => {
                refusal_in(&error.to_string()).map_or(Outcome::Failed(error), Outcome::Refused)
            }
            Err(payload) => {
                let refusal = payload
                    .downcast_ref::<String>()
                    .and_then(|message| refusal_in(message));
                refusal.map_or(Outcome::Panicked(payload), Outcome::Refused)
            }
        }
    }
}

/// The error for a request that is not served. Its `reason` is seen only where a builder unwraps it
/// in a program that aborts on a panic.
pub fn refusal(number: usize, reason: impl std::fmt::Display) -> candle_core::Error {
    static QUIETEN: Once = Once::new();
    // The panic of an unwrapped refusal is caught, so its message would only mislead.
    if cfg!(panic = "unwind") && !std::thread::panicking() {
        QUIETEN.call_once(|| {
            let others = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                if info.payload_as_str().and_then(refusal_in).is_none() {
                    others(info);
                }
            }));
        });
    }
    candle_core::Error::Msg(format!("{REFUSAL}{number}: {reason}"))
}

fn refusal_in(message: &str) -> Option<usize> {
    let (_, rest) = message.split_once(REFUSAL)?;
    rest.split_once(':')?.0.parse().ok()
}

/// Whether the table has the key, or the parts that a load would make it of.
pub fn has_key(table: &Table, key: &str) -> bool {
    table.get(key).is_some() || Parts::of_weight_norm(key, &|key| table.position(key)).is_some()
}

impl Ask {
    pub fn slot(&self) -> Result<Slot> {
        let shape = self.shape.as_deref().unwrap_or_default();
        Ok(Slot {
            takes_any_shape: self.shape.is_none(),
            ..Slot::new(&self.key, shape, from_candle(self.dtype)?)
        })
    }

    /// What the table has for it, if that fits.
    pub fn bind(&self, rewriter: &Rewriter, table: &Table) -> Option<Binding> {
        if rewriter.is_fresh(&self.key) {
            return None;
        }
        let slot = self.slot().ok()?;
        let found = plan::find(table, &slot, TargetKind::Model)?;
        plan::bind(rewriter, table, &slot, found, false).ok()
    }

    /// The shape in which it gets its initial values, if the rules allow that.
    pub fn initial_shape(&self, rewriter: &Rewriter, table: &Table) -> Option<&[usize]> {
        let is_allowed = table.get(&self.key).is_none()
            && rewriter.states_of(&self.key, Statement::AllowMissing);
        let is_fresh = rewriter.is_fresh(&self.key);
        self.shape.as_deref().filter(|_| is_allowed || is_fresh)
    }
}

impl<S: Server> SimpleBackend for Backend<S> {
    fn get(
        &self,
        shape: Shape,
        key: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let ask = Ask {
            key: key.into(),
            shape: Some(shape.dims().into()),
            dtype,
            device: device.location(),
        };
        self.0.serve(ask, init, device)
    }

    fn get_unchecked(
        &self,
        key: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let ask = Ask {
            key: key.into(),
            shape: None,
            dtype,
            device: device.location(),
        };
        self.0.serve(ask, Init::default(), device)
    }

    fn contains_tensor(&self, key: &str) -> bool {
        self.0.contains(key)
    }
}
