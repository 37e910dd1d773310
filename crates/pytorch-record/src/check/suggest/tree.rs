//! Where the pairs made so far lie in the two trees. Neighbours tend to stay neighbours.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::modules::Module;
use crate::text;

/// Only the nearest ancestors say much.
const MOST_ANCESTORS: usize = 6;

/// The parents of one side's modules.
struct Tree {
    /// For each module, from its parent up.
    ancestors: Vec<SmallVec<[u32; MOST_ANCESTORS]>>,
    is_indexed: Vec<bool>,
    pairs_below: Vec<u32>,
}

pub struct Trees {
    sides: [Tree; 2],
    /// The pairs with their source below one node and their target below another.
    shared: HashMap<(u32, u32), u32>,
}

impl Tree {
    fn new(modules: &[Module]) -> Self {
        let mut nodes = HashMap::<&str, u32>::default();
        let mut is_indexed = Vec::new();
        let mut ancestors = Vec::with_capacity(modules.len());
        for module in modules {
            let parents = module.path.rmatch_indices('.').map(|(dot, _)| &module.path[..dot]).chain([""]);
            let node = |path| {
                *nodes.entry(path).or_insert_with(|| {
                    is_indexed.push(text::is_index(text::split_leaf(path).1));
                    is_indexed.len() as u32 - 1
                })
            };
            ancestors.push(parents.take(MOST_ANCESTORS).map(node).collect());
        }
        Self { ancestors, pairs_below: vec![0; is_indexed.len()], is_indexed }
    }

    /// The nearest ancestor with a pair below it.
    fn anchor(&self, module: usize, must_be_indexed: bool) -> Option<u32> {
        let is_anchor =
            |&node: &u32| self.pairs_below[node as usize] > 0 && (self.is_indexed[node as usize] || !must_be_indexed);
        self.ancestors[module].iter().copied().find(is_anchor)
    }
}

impl Trees {
    pub fn new(sources: &[Module], targets: &[Module]) -> Self {
        Self { sides: [Tree::new(sources), Tree::new(targets)], shared: HashMap::default() }
    }

    pub fn link(&mut self, source: usize, target: usize) {
        for (tree, module) in self.sides.iter_mut().zip([source, target]) {
            tree.ancestors[module].iter().for_each(|&node| tree.pairs_below[node as usize] += 1);
        }
        for &above_source in &self.sides[0].ancestors[source] {
            self.sides[1].ancestors[target]
                .iter()
                .for_each(|&above_target| *self.shared.entry((above_source, above_target)).or_default() += 1);
        }
    }

    /// From 0 to 1: how far the two modules' paired neighbours are each other's.
    pub fn agreement(&self, source: usize, target: usize) -> f32 {
        let Some(anchors) = self.anchors(source, target, false) else { return 0.0 };
        let shared = self.shared.get(&anchors).copied().unwrap_or(0);
        let either =
            self.sides[0].pairs_below[anchors.0 as usize] + self.sides[1].pairs_below[anchors.1 as usize] - shared;
        shared as f32 / either as f32
    }

    /// Whether the two lie in numbered blocks that have been paired with others.
    pub fn are_apart(&self, source: usize, target: usize) -> bool {
        self.anchors(source, target, true).is_some_and(|anchors| !self.shared.contains_key(&anchors))
    }

    fn anchors(&self, source: usize, target: usize, must_be_indexed: bool) -> Option<(u32, u32)> {
        self.sides[0].anchor(source, must_be_indexed).zip(self.sides[1].anchor(target, must_be_indexed))
    }
}
