//! Where the pairs made so far lie in the two trees. Neighbours tend to stay neighbours.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::key::Key;
use crate::suggest::modules::Module;
use crate::suggest::sides::{Both, Pair, SIDES, Side};

/// Only the nearest ancestors say much.
const MOST_ANCESTORS: usize = 6;

pub struct Trees {
    trees: Both<Tree>,
    /// For a node of each tree, how many pairs lie below both.
    shared: HashMap<Both<usize>, u32>,
}

struct Tree {
    /// For each module, the nodes from its parent up.
    ancestors: Vec<SmallVec<[usize; MOST_ANCESTORS]>>,
    nodes: Vec<Node>,
}

#[derive(Default)]
struct Node {
    is_numbered: bool,
    /// Whether it is a numbered block with a module that is paired into a numbered block.
    is_settled: bool,
    pairs_below: u32,
    /// The module on the other side that one of its own modules is paired with.
    partner: Option<usize>,
}

impl Tree {
    fn new(modules: &[Module]) -> Self {
        let mut nodes = Vec::new();
        let mut numbers = HashMap::default();
        let mut ancestors = Vec::with_capacity(modules.len());
        for module in modules {
            let nearest = Key(&module.path).ancestors().rev().take(MOST_ANCESTORS);
            let numbered = nearest.map(|path| {
                *numbers.entry(path).or_insert_with(|| {
                    let is_numbered = path.ends_with(|c: char| c.is_ascii_digit());
                    nodes.push(Node {
                        is_numbered,
                        ..Node::default()
                    });
                    nodes.len() - 1
                })
            });
            ancestors.push(numbered.collect());
        }
        Self { ancestors, nodes }
    }

    fn parent(&self, module: usize) -> usize {
        self.ancestors[module][0]
    }

    fn nearest_ancestor(&self, module: usize, matches: impl Fn(&Node) -> bool) -> Option<usize> {
        self.ancestors[module]
            .iter()
            .copied()
            .find(|&node| matches(&self.nodes[node]))
    }

    /// Whether neither module's parent lies above the other module.
    fn are_in_other_branches(&self, a: usize, b: usize) -> bool {
        !self.ancestors[a].contains(&self.parent(b)) && !self.ancestors[b].contains(&self.parent(a))
    }
}

impl Trees {
    pub fn new(modules: Both<&[Module]>) -> Self {
        Self {
            trees: modules.map(Tree::new),
            shared: HashMap::default(),
        }
    }

    pub fn link(&mut self, pair: Pair) {
        let joins_blocks = self
            .nearest_ancestors(pair, |node| node.is_numbered)
            .is_some();
        for side in SIDES {
            let Tree { ancestors, nodes } = &mut self.trees[side];
            let ancestors = &ancestors[pair[side]];
            nodes[ancestors[0]]
                .partner
                .get_or_insert(pair[side.other()]);
            for &ancestor in ancestors {
                let node = &mut nodes[ancestor];
                node.pairs_below += 1;
                node.is_settled |= joins_blocks && node.is_numbered;
            }
        }
        for &source in &self.trees.source.ancestors[pair.source] {
            for &target in &self.trees.target.ancestors[pair.target] {
                *self.shared.entry(Both { source, target }).or_default() += 1;
            }
        }
    }

    /// From 0 to 1: how far the two modules' paired neighbours are each other's.
    pub fn agreement(&self, pair: Pair) -> f32 {
        let Some(anchors) = self.nearest_ancestors(pair, |node| node.pairs_below > 0) else {
            return 0.0;
        };
        let below = |side: Side| self.trees[side].nodes[anchors[side]].pairs_below;
        let below_both = self.shared.get(&anchors).copied().unwrap_or(0);
        let below_either = below(Side::Source) + below(Side::Target) - below_both;
        below_both as f32 / below_either as f32
    }

    /// Whether the two lie in numbered blocks that have been paired with others.
    pub fn would_cross_blocks(&self, pair: Pair) -> bool {
        let blocks = self.nearest_ancestors(pair, |node| node.is_settled);
        blocks.is_some_and(|blocks| !self.shared.contains_key(&blocks))
    }

    /// Whether each has a sibling that is paired into another branch than the other's.
    pub fn would_tear_siblings(&self, pair: Pair) -> bool {
        let parents = Both::from_fn(|side| self.trees[side].parent(pair[side]));
        let has_sibling_elsewhere = |side: Side| {
            let partner = self.trees[side].nodes[parents[side]].partner;
            partner.is_some_and(|partner| {
                self.trees[side.other()].are_in_other_branches(partner, pair[side.other()])
            })
        };
        SIDES.into_iter().all(has_sibling_elsewhere) && !self.shared.contains_key(&parents)
    }

    fn nearest_ancestors(
        &self,
        pair: Pair,
        matches: impl Fn(&Node) -> bool,
    ) -> Option<Both<usize>> {
        let nearest = |side: Side| self.trees[side].nearest_ancestor(pair[side], &matches);
        Some(Both {
            source: nearest(Side::Source)?,
            target: nearest(Side::Target)?,
        })
    }
}
