//! An output head that the file lacks shares the token embedding.

use foldhash::HashSet;

use crate::plan::Choice;
use crate::rewrite::{Edit, Rule, Step, escape_pattern, escape_replacement};
use crate::suggest::MOST_CHOICES;
use crate::suggest::draft::{Draft, Progress};
use crate::suggest::modules::Module;
use crate::suggest::pairing::Pairing;
use crate::suggest::sides::{Both, Pair, SIDES, Side};
use crate::suggest::words::Words;
use crate::tensor::layout::is_square;

pub fn tie_heads(draft: &mut Draft<'_>, modules: Both<&[Module]>, pairing: &Pairing) -> Progress {
    let free = |side: Side| {
        modules[side]
            .iter()
            .zip(&pairing.is_free[side])
            .filter_map(|(module, is_free)| is_free.then_some(module))
    };
    let spare: HashSet<_> = free(Side::Source).map(|source| source.signature).collect();
    let heads =
        free(Side::Target).filter(|target| !spare.contains(&target.signature) && is_head(target));
    for head in heads.take(MOST_CHOICES) {
        let is_embedding = |pair: &&Pair| {
            let is_named_so =
                |side: Side| Words::new(&modules[side][pair[side]].path).is_token_embedding();
            modules.target[pair.target].shape == head.shape && SIDES.into_iter().any(is_named_so)
        };
        let embeddings = pairing.pairs.iter().filter(is_embedding).take(MOST_CHOICES);
        let embeddings: Vec<_> = embeddings
            .map(|pair| modules.target[pair.target].weight_key())
            .collect();
        let tie = |key: &&str| {
            vec![Rule::new(
                format!("^{}$", escape_pattern(key)),
                Edit::Tie {
                    to: escape_replacement(head.weight_key()),
                },
            )]
        };
        // An adapter may have trained the embedding apart from the head.
        let is_adapted = |key: &str| {
            draft
                .table
                .get(key)
                .is_some_and(|entry| entry.steps.contains(&Step::Lora))
        };
        match &embeddings[..] {
            [] => {}
            [only] if !is_adapted(only) => draft.add(tie(only))?,
            _ => draft.choices.push(Choice {
                question: format!("does {} share one of these embeddings?", head.path),
                answers: embeddings.iter().map(tie).collect(),
            }),
        }
    }
    Ok(())
}

fn is_head(module: &Module) -> bool {
    if module.shape.len() != 2 || is_square(&module.shape) || !module.name.numbers.is_empty() {
        return false;
    }
    let words = Words::new(&module.path);
    words.has("head") || words.has("out") || (words.has("decoder") && module.parent().is_empty())
}
