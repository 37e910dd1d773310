//! Modules whose names differ only in their numbers.

use foldhash::HashSet;

use crate::key::{Key, Numbered};
use crate::rewrite::cover::values_by_place;
use crate::suggest::modules::Module;
use crate::suggest::words::{Moment, Words};
use crate::text;

pub struct Family<'a> {
    /// In the order of their numbers.
    pub members: Vec<usize>,
    pub first: &'a Module,
    pub words: Words,
    /// For a norm: its turn among those of its block, if all their names tell.
    pub turn: Option<Ordinal>,
    /// For each number, the values that it takes.
    pub values: Vec<Vec<u32>>,
}

/// A place among peers.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ordinal {
    pub rank: usize,
    pub count: usize,
    /// Whether the peers count from 0 without gaps.
    pub is_index: bool,
    /// How many counters run inside this one.
    pub inner_counters: usize,
    /// Whether it ends a word, as in `conv1`, and so is more a name than an index.
    pub ends_word: bool,
}

pub fn families(modules: &[Module]) -> Vec<Family<'_>> {
    let by_name = text::group_by(0..modules.len(), |&module| modules[module].family_key());
    let mut families: Vec<_> = by_name
        .into_iter()
        .map(|members| Family::new(modules, members))
        .collect();
    mark_gated_layers(&mut families);
    let norms = families
        .iter_mut()
        .filter(|family| family.first.shape.len() == 1 && family.words.is_block_norm());
    for norms_of_block in text::group_by(norms, |family| family.block()) {
        order_norms(norms_of_block);
    }
    families
}

/// Beside a gate, `up` is not the first of two layers, and another model's `inner` may be either.
fn mark_gated_layers(families: &mut [Family<'_>]) {
    let gates = families.iter().filter(|family| family.words.has("gate"));
    let gates: HashSet<_> = gates
        .map(|gate| (gate.template().parent(), gate.first.signature))
        .collect();
    for family in families {
        if family.words.has("up")
            && gates.contains(&(family.template().parent(), family.first.signature))
        {
            family.words.replace("up", "gated up");
            family.words.place = None;
        }
    }
}

fn order_norms(mut norms: Vec<&mut Family<'_>>) {
    let count = norms.len();
    norms.retain(|norm| norm.words.moment().is_some());
    norms.sort_by_key(|norm| norm.words.moment());
    let moments: Vec<_> = norms
        .iter()
        .filter_map(|norm| norm.words.moment())
        .collect();
    if moments.len() < 2 || moments.array_windows().any(|[a, b]| a == b) {
        return;
    }
    if moments.len() == count {
        for (rank, norm) in norms.iter_mut().enumerate() {
            norm.turn = Some(Ordinal {
                rank,
                count,
                ..Ordinal::default()
            });
        }
    }
    if let [first, second] = &mut norms[..]
        && is_one_norm_for_each_sublayer(&moments, count)
        && first.template().contains(Numbered::BLOCK_INDEX)
    {
        first.words.serve_attention();
        second.words.serve_feed_forward();
    }
}

/// As in Llama, whose `post_attention_layernorm` is the feed-forward's. A block of four norms has
/// one on either side of each sublayer.
fn is_one_norm_for_each_sublayer(moments: &[Moment], norms_in_block: usize) -> bool {
    let straddle_attention = matches!(moments, [first, second] if *first <= Moment::AtAttention && *second > Moment::AtAttention);
    straddle_attention && norms_in_block < 4
}

impl<'a> Family<'a> {
    fn new(modules: &'a [Module], mut members: Vec<usize>) -> Self {
        members.sort_by_key(|&module| &modules[module].name.numbers);
        let first = &modules[members[0]];
        let name = first
            .name
            .fill(str::to_owned, |place| first.name.numbers[place].to_string());
        Self {
            values: values_by_place(members.iter().map(|&module| &modules[module].name)),
            words: Words::of_module(&name, first.shape.len()),
            turn: None,
            members,
            first,
        }
    }

    pub fn template(&self) -> Key<'a> {
        Key(&self.first.name.template)
    }

    /// The template up to its innermost block, or else up to its last name.
    fn block(&self) -> &'a str {
        let template = self.template();
        template
            .0
            .rsplit_once(Numbered::BLOCK_INDEX)
            .map_or(template.parent().0, |(block, _)| block)
    }

    /// Whether its members lie in repeated blocks, not once in the model or side by side in a list.
    pub fn is_in_blocks(&self) -> bool {
        let numbers_in_parent = self.template().parent().matches(Numbered::HOLE).count();
        self.counters_from(0) > self.counters_from(numbers_in_parent)
    }

    /// How many of its numbers vary, from number `place` on.
    pub fn counters_from(&self, place: usize) -> usize {
        self.values
            .iter()
            .skip(place)
            .filter(|values| values.len() > 1)
            .count()
    }

    /// What a member's number at `place` says about its order.
    pub fn ordinal(&self, member: &Module, place: usize) -> Option<Ordinal> {
        let values = &self.values[place];
        let word_before = Key(member.name.template.split(Numbered::HOLE).nth(place)?).leaf();
        // Llama's w1, w2 and w3 are not numbered in the order that they run.
        if word_before == "w" && values.len() >= 3 {
            return None;
        }
        Some(Ordinal {
            rank: values.binary_search(&member.name.numbers[place]).ok()?,
            count: values.len(),
            is_index: *values.last()? as usize == values.len() - 1,
            inner_counters: self.counters_from(place + 1),
            ends_word: !word_before.is_empty(),
        })
    }
}
