//! Where the pairs made so far lie in the two trees. Neighbours tend to stay neighbours.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::modules::Module;

/// Only the nearest ancestors say much.
const MOST_ANCESTORS: usize = 6;

/// The parents of one side's modules.
struct Tree {
    /// For each module, from its parent up.
    ancestors: Vec<SmallVec<[u32; MOST_ANCESTORS]>>,
    is_indexed: Vec<bool>,
    /// Numbered blocks with a module that is paired into a numbered block.
    is_settled: Vec<bool>,
    pairs_below: Vec<u32>,
    /// For each node, the module on the other side that one of its own modules is paired with.
    partners: Vec<Option<usize>>,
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
            let parents = module
                .path
                .rmatch_indices('.')
                .map(|(dot, _)| &module.path[..dot])
                .chain([""]);
            let node = |path| {
                *nodes.entry(path).or_insert_with(|| {
                    is_indexed.push(<str>::ends_with(path, |c: char| c.is_ascii_digit()));
                    is_indexed.len() as u32 - 1
                })
            };
            ancestors.push(parents.take(MOST_ANCESTORS).map(node).collect());
        }
        Self {
            ancestors,
            pairs_below: vec![0; is_indexed.len()],
            partners: vec![None; is_indexed.len()],
            is_settled: vec![false; is_indexed.len()],
            is_indexed,
        }
    }

    /// The nearest ancestor with a pair below it.
    fn anchor(&self, module: usize, must_be_settled: bool) -> Option<u32> {
        let is_anchor = |&node: &u32| {
            self.pairs_below[node as usize] > 0
                && (self.is_settled[node as usize] || !must_be_settled)
        };
        self.ancestors[module].iter().copied().find(is_anchor)
    }
}

impl Trees {
    pub fn new(sources: &[Module], targets: &[Module]) -> Self {
        Self {
            sides: [Tree::new(sources), Tree::new(targets)],
            shared: HashMap::default(),
        }
    }

    pub fn link(&mut self, source: usize, target: usize) {
        let is_in_block = |tree: &Tree, module: usize| {
            tree.ancestors[module]
                .iter()
                .any(|&node| tree.is_indexed[node as usize])
        };
        let settles = is_in_block(&self.sides[0], source) && is_in_block(&self.sides[1], target);
        for (tree, (module, partner)) in self
            .sides
            .iter_mut()
            .zip([(source, target), (target, source)])
        {
            tree.partners[tree.ancestors[module][0] as usize].get_or_insert(partner);
            for node in tree.ancestors[module].iter().map(|&node| node as usize) {
                tree.pairs_below[node] += 1;
                tree.is_settled[node] |= settles && tree.is_indexed[node];
            }
        }
        for &above_source in &self.sides[0].ancestors[source] {
            self.sides[1].ancestors[target]
                .iter()
                .for_each(|&above_target| {
                    *self.shared.entry((above_source, above_target)).or_default() += 1
                });
        }
    }

    /// From 0 to 1: how far the two modules' paired neighbours are each other's.
    pub fn agreement(&self, source: usize, target: usize) -> f32 {
        let Some(anchors) = self.anchors(source, target, false) else {
            return 0.0;
        };
        let shared = self.shared.get(&anchors).copied().unwrap_or(0);
        let either = self.sides[0].pairs_below[anchors.0 as usize]
            + self.sides[1].pairs_below[anchors.1 as usize]
            - shared;
        shared as f32 / either as f32
    }

    /// Whether the two lie in numbered blocks that have been paired with others.
    pub fn are_apart(&self, source: usize, target: usize) -> bool {
        self.anchors(source, target, true)
            .is_some_and(|anchors| !self.shared.contains_key(&anchors))
    }

    /// Whether each has a sibling that is paired into another branch than the other's.
    pub fn would_tear_siblings(&self, source: usize, target: usize) -> bool {
        let modules = [source, target];
        let parents = [0, 1].map(|side| self.sides[side].ancestors[modules[side]][0]);
        let is_elsewhere = |side: usize| {
            let (other, own) = (&self.sides[1 - side].ancestors, modules[1 - side]);
            let partner = self.sides[side].partners[parents[side] as usize];
            partner.is_some_and(|partner| {
                !other[own].contains(&other[partner][0]) && !other[partner].contains(&other[own][0])
            })
        };
        is_elsewhere(0) && is_elsewhere(1) && !self.shared.contains_key(&(parents[0], parents[1]))
    }

    fn anchors(&self, source: usize, target: usize, must_be_settled: bool) -> Option<(u32, u32)> {
        self.sides[0]
            .anchor(source, must_be_settled)
            .zip(self.sides[1].anchor(target, must_be_settled))
    }
}
