//! What a builder asked for in one call.

use candle_core::Device;
use foldhash::HashMap;

use super::builder::Ask;
use super::devices::Devices;
use crate::error::Result;
use crate::plan::Target;

#[derive(Default)]
pub struct Wants {
    /// The distinct requests that were answered with a tensor.
    numbers: HashMap<Ask, usize>,
    /// For each of those, in the order that they came.
    pub wanted: Vec<Wanted>,
    pub devices: Devices,
    /// Keys that it looked for in vain.
    pub absent: Vec<String>,
    /// Whether it failed before its end.
    pub is_cut_short: bool,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    pub device: usize,
    /// How often it was asked for.
    pub times: usize,
}

impl Wants {
    pub fn add(&mut self, ask: Ask, device: &Device) {
        let number = *self.numbers.entry(ask).or_insert(self.wanted.len());
        if number == self.wanted.len() {
            self.wanted.push(Wanted {
                device: self.devices.number(device),
                times: 0,
            });
        }
        self.wanted[number].times += 1;
    }

    pub fn number(&self, ask: &Ask) -> Option<usize> {
        self.numbers.get(ask).copied()
    }

    pub fn asks(&self) -> Vec<&Ask> {
        let mut asks = vec![None; self.wanted.len()];
        for (ask, &number) in &self.numbers {
            asks[number] = Some(ask);
        }
        asks.into_iter().flatten().collect()
    }

    /// It has one slot for each distinct request.
    pub fn target(&self) -> Result<Target> {
        Ok(Target {
            name: "the model".into(),
            slots: self
                .asks()
                .into_iter()
                .map(Ask::slot)
                .collect::<Result<_>>()?,
            absent: self.absent.clone(),
            is_cut_short: self.is_cut_short,
            ..Target::default()
        })
    }
}
