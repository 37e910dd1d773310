//! Finds out what a builder wants by calling it with stand-in tensors.
//!
//! Builders also probe: they ask for a key, and on an error do without it or try another. So a
//! request that the file cannot serve counts only if refusing it makes the builder fail.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use candle_core::{Device, Tensor};
use candle_nn::{Init, VarBuilder};
use foldhash::{HashMap, HashSet};

use super::builder::{Ask, Builder, Outcome, Server, has_key, refusal};
use super::stand_ins::StandIns;
use super::tensors::to_candle;
use super::wants::Wants;
use crate::key::Key;
use crate::opened::Opened;
use crate::rewrite::Table;
use crate::sync::lock;
use crate::tensor::Dims;
use crate::text;

/// A builder may ask for further layers until one is refused. It gets this many more than the
/// file's longest list has.
const SPARE_LAYERS: usize = 32;
/// After this, the probes that are left count as faults. Only a load that fails gets here.
const PATIENCE: Duration = Duration::from_secs(5);

/// One call of a builder.
pub struct Survey {
    pub wants: Wants,
    /// How many of its requests the table could not serve, and were given a stand-in all the same.
    pub granted: usize,
    refused: Vec<String>,
    /// Which of the refusals it failed with.
    fatal: Option<usize>,
}

/// The requests that get a stand-in although the table cannot serve them.
#[derive(Clone)]
enum Grant {
    /// By the templates of their keys.
    Families(HashSet<String>),
    All,
}

/// Which refusal to blame for a failure. With alternatives, the builder reports the first one's,
/// though it is the last one that came closer as often as not.
#[derive(Clone, Copy, PartialEq)]
enum Blame {
    Reported,
    Last,
}

pub struct Surveyor<'a, F> {
    pub builder: &'a mut Builder<F>,
    pub source: &'a Arc<Opened>,
    pub table: Arc<Table>,
    /// What a refusal says.
    pub explanation: Arc<str>,
}

struct StandInServer {
    source: Arc<Opened>,
    table: Arc<Table>,
    grant: Grant,
    explanation: Arc<str>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    wants: Wants,
    granted: usize,
    refused: Vec<String>,
    stand_ins: StandIns,
    /// Of the requests that the table cannot serve, by the templates of their keys.
    asked_by_family: HashMap<String, usize>,
    longest_list: Option<usize>,
    /// What came before the last key that was found only with something before it.
    wrapper: String,
}

impl<T, F: FnMut(VarBuilder<'static>) -> candle_core::Result<T>> Surveyor<'_, F> {
    /// Gives the builder all that it asks for. If nothing had to be granted, this is exact.
    pub fn generously(&mut self) -> Survey {
        self.run(Grant::All)
    }

    /// Gives it only what it cannot do without.
    pub fn strictly(&mut self) -> Survey {
        let deadline = Instant::now() + PATIENCE;
        let first = self.grant_until_built(Blame::Reported, deadline);
        if first.granted < 2 {
            return first;
        }
        let second = self.grant_until_built(Blame::Last, deadline);
        if second.granted < first.granted {
            second
        } else {
            first
        }
    }

    fn grant_until_built(&mut self, blame: Blame, deadline: Instant) -> Survey {
        let mut families = HashSet::default();
        loop {
            let survey = self.run(Grant::Families(families.clone()));
            let reported = survey
                .fatal
                .filter(|_| blame == Blame::Reported)
                .and_then(|number| survey.refused.get(number));
            let Some(key) = reported
                .or(survey.refused.last())
                .filter(|_| survey.wants.is_cut_short)
            else {
                return survey;
            };
            if !families.insert(Key(key).template()) || Instant::now() > deadline {
                return self.generously();
            }
        }
    }

    fn run(&mut self, grant: Grant) -> Survey {
        let server = Arc::new(StandInServer {
            source: self.source.clone(),
            table: self.table.clone(),
            grant,
            explanation: self.explanation.clone(),
            state: Mutex::default(),
        });
        let outcome = self.builder.run(&server);
        let State {
            mut wants,
            granted,
            refused,
            ..
        } = std::mem::take(&mut *lock(&server.state));
        wants.is_cut_short = !matches!(outcome, Outcome::Built(_));
        wants.absent.extend_from_slice(&refused);
        let fatal = if let Outcome::Refused(number) = outcome {
            Some(number)
        } else {
            None
        };
        Survey {
            wants,
            granted,
            refused,
            fatal,
        }
    }
}

impl StandInServer {
    fn grants(&self, ask: &Ask, state: &mut State) -> bool {
        let family = Key(&ask.key).template();
        let is_granted = match &self.grant {
            Grant::Families(families) => families.contains(&family),
            Grant::All => true,
        };
        let longest_list = *state.longest_list.get_or_insert_with(|| {
            let families = text::group_by(self.table.keys(), |key| Key(key).template());
            families.iter().map(Vec::len).max().unwrap_or(0)
        });
        let asked = state.asked_by_family.entry(family).or_default();
        *asked += 1;
        is_granted && *asked <= longest_list + SPARE_LAYERS
    }

    /// For a request without a shape: that of a key which ends as this one does.
    fn likely_shape(&self, key: &str, state: &mut State) -> Dims {
        if self.table.get(&[&state.wrapper, key].concat()).is_none() {
            let wrapper = self
                .table
                .keys()
                .filter_map(|known| known.strip_suffix(key))
                .find(|start| start.is_empty() || start.ends_with('.'));
            state.wrapper = wrapper.unwrap_or_default().into();
        }
        let entry = self.table.get(&[&state.wrapper, key].concat());
        entry.map_or(Dims::from_slice(&[1]), |entry| entry.tensor.shape().into())
    }
}

impl Server for StandInServer {
    fn serve(&self, ask: Ask, _: Init, device: &Device) -> candle_core::Result<Tensor> {
        let rewriter = &self.source.rewriter;
        let binding = ask.bind(rewriter, &self.table);
        let state = &mut *lock(&self.state);
        let mut dtype = ask.dtype;
        let shape = if let Some(binding) = binding {
            // A cast rule fixes the dtype that the builder will get.
            dtype = to_candle(binding.dtype).unwrap_or(dtype);
            binding.tensor.layout.shape
        } else if let Some(shape) = ask.initial_shape(rewriter, &self.table) {
            shape.into()
        } else if self.grants(&ask, state) {
            state.granted += 1;
            ask.shape
                .clone()
                .unwrap_or_else(|| self.likely_shape(&ask.key, state))
        } else {
            let error = refusal(
                state.refused.len(),
                format_args!("no tensor fits {}{}", ask.key, self.explanation),
            );
            state.refused.push(ask.key);
            return Err(error);
        };
        state.wants.add(ask, device);
        state
            .stand_ins
            .get(&shape, dtype, device)
            .map_err(candle_core::Error::wrap)
    }

    fn contains(&self, key: &str) -> bool {
        let is_there = has_key(&self.table, key);
        if !is_there {
            lock(&self.state).wants.absent.push(key.into());
        }
        is_there
    }
}
