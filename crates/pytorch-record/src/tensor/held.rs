//! A model's own values, which stay on their device until they are read.

use std::sync::{Arc, Mutex};

use super::expression::Operation;
use super::{DType, Tensor};
use crate::error::Result;
use crate::sync::lock;

pub struct Held {
    fetch: Box<dyn Fn() -> Result<Arc<dyn OnHost>> + Send + Sync>,
    fetched: Mutex<Option<Arc<dyn OnHost>>>,
}

/// Elements in C order that this process can read.
pub trait OnHost: Send + Sync {
    /// `start` counts elements.
    fn read(&self, start: usize, out: &mut [u8]) -> Result<()>;
}

impl Held {
    /// What is fetched stays until [`release`](Self::release).
    pub fn on_host(&self) -> Result<Arc<dyn OnHost>> {
        if let Some(fetched) = &*lock(&self.fetched) {
            return Ok(fetched.clone());
        }
        // No lock is held here, since a framework may run our other tasks while it waits.
        let fetched = (self.fetch)()?;
        *lock(&self.fetched) = Some(fetched.clone());
        Ok(fetched)
    }

    pub fn release(&self) {
        *lock(&self.fetched) = None;
    }
}

impl Tensor {
    pub fn held(
        dtype: DType,
        shape: &[usize],
        fetch: impl Fn() -> Result<Arc<dyn OnHost>> + Send + Sync + 'static,
    ) -> Self {
        Self::derived(
            dtype,
            shape,
            Operation::Held(Held {
                fetch: Box::new(fetch),
                fetched: Mutex::default(),
            }),
        )
    }

    /// The model's values that it is computed from.
    pub fn held_inputs(&self) -> Vec<&Held> {
        match self.derivation().map(|derived| &derived.operation) {
            None => Vec::new(),
            Some(Operation::Held(held)) => vec![held],
            Some(operation) => operation
                .inputs()
                .into_iter()
                .flat_map(Self::held_inputs)
                .collect(),
        }
    }
}

/// Runs `work` with the tensors' values on the host, and then lets those go.
pub fn with_values<T>(tensors: &[&Tensor], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let held = || tensors.iter().flat_map(|tensor| tensor.held_inputs());
    let outcome = held()
        .try_for_each(|held| held.on_host().map(drop))
        .and_then(|()| work());
    held().for_each(Held::release);
    outcome
}
