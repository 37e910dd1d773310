//! Puts dotted keys back into the dicts and lists that they came from, among the plain values.

use foldhash::{HashMap, HashSet};
use serde_pickle::{HashableValue, Value as Plain};

use crate::format::values::key_name;
use crate::key::Key;

/// A checkpoint's structure without its tensors.
pub struct Beside {
    pub values: Plain,
    /// The keys of the containers that held tensors.
    pub branches: HashSet<String>,
}

pub enum Node {
    /// An item, by its number.
    Tensor(usize),
    Dict(Vec<(Plain, Node)>),
    List(Vec<Node>),
    Tuple(Vec<Node>),
    Plain(Plain),
}

/// A tensor that has yet to find its place.
#[derive(Clone, Copy)]
struct Loose<'a> {
    key: &'a str,
    item: usize,
}

struct Nester<'a> {
    branches: &'a HashSet<String>,
}

/// A key that no container leads to stays whole, in the nearest dict.
pub fn nest<'a>(keys: impl Iterator<Item = &'a str>, beside: Option<Beside>) -> Node {
    let loose = keys
        .enumerate()
        .map(|(item, key)| Loose { key, item })
        .collect();
    match beside {
        Some(Beside {
            values: Plain::Dict(values),
            branches,
        }) => Nester {
            branches: &branches,
        }
        .dict(values.into_iter().collect(), Key(""), loose),
        _ => Nester {
            branches: &HashSet::default(),
        }
        .dict(Vec::new(), Key(""), loose),
    }
}

impl Nester<'_> {
    /// Takes from `loose` what it has a place for. All of them lie within `path`.
    fn node(&self, value: Plain, path: Key<'_>, loose: &mut Vec<Loose<'_>>) -> Node {
        match value {
            Plain::Dict(items) => {
                self.dict(items.into_iter().collect(), path, std::mem::take(loose))
            }
            Plain::List(elements) => Node::List(self.sequence(elements, path, loose)),
            Plain::Tuple(elements) => Node::Tuple(self.sequence(elements, path, loose)),
            other => Node::Plain(other),
        }
    }

    fn dict(
        &self,
        mut items: Vec<(HashableValue, Plain)>,
        path: Key<'_>,
        loose: Vec<Loose<'_>>,
    ) -> Node {
        // A pickled module's attributes mean nothing without its class, so it becomes a state dict.
        let has = |name: &str| {
            items
                .iter()
                .any(|(key, _)| matches!(key, HashableValue::String(key) if key == name))
        };
        if has("_modules") && has("_parameters") {
            items.clear();
        }
        let paths: Vec<_> = items
            .iter()
            .map(|(name, _)| path.child(&key_name(name.clone())))
            .collect();
        let is_container = |number: &usize| {
            matches!(
                items[*number].1,
                Plain::Dict(_) | Plain::List(_) | Plain::Tuple(_)
            )
        };
        let containers: HashMap<_, _> = (0..items.len())
            .filter(is_container)
            .map(|number| (&*paths[number], number))
            .collect();
        let mut inside = vec![Vec::new(); items.len()];
        let mut here = Vec::new();
        for tensor in loose {
            match Key(tensor.key).ancestors().find_map(|ancestor| {
                containers
                    .get(ancestor.0)
                    .filter(|_| ancestor.len() > path.len())
            }) {
                Some(&number) => inside[number].push(tensor),
                None => here.push(tensor),
            }
        }
        let taken: HashSet<_> = here.iter().map(|tensor| tensor.key).collect();
        let mut children = Vec::new();
        for (((name, value), path), mut inside) in items.into_iter().zip(&paths).zip(inside) {
            let node = self.node(value, Key(path), &mut inside);
            let is_emptied = matches!(&node, Node::Dict(items) if items.is_empty())
                && self.branches.contains(path);
            if !is_emptied && !taken.contains(&**path) {
                children.push((name.into_value(), node));
            }
            here.append(&mut inside);
        }
        let name = |tensor: &Loose<'_>| Plain::String(tensor.key[path.as_prefix().len()..].into());
        let tensors = here
            .iter()
            .map(|tensor| (name(tensor), Node::Tensor(tensor.item)));
        Node::Dict(tensors.chain(children).collect())
    }

    fn sequence(
        &self,
        elements: Vec<Plain>,
        path: Key<'_>,
        loose: &mut Vec<Loose<'_>>,
    ) -> Vec<Node> {
        let mut by_index = HashMap::<&str, Vec<Loose<'_>>>::default();
        for tensor in loose.drain(..) {
            let rest = &tensor.key[path.as_prefix().len()..];
            by_index
                .entry(rest.split('.').next().unwrap_or(rest))
                .or_default()
                .push(tensor);
        }
        let mut nodes = Vec::with_capacity(elements.len());
        for (index, element) in elements.into_iter().enumerate() {
            let index = index.to_string();
            let path = path.child(&index);
            let mut inside = by_index.remove(&*index).unwrap_or_default();
            match inside.iter().position(|tensor| tensor.key == path) {
                Some(itself) => nodes.push(Node::Tensor(inside.remove(itself).item)),
                None => nodes.push(self.node(element, Key(&path), &mut inside)),
            }
            loose.append(&mut inside);
        }
        loose.extend(by_index.into_values().flatten());
        loose.sort_by_key(|tensor| tensor.item);
        nodes
    }
}
