//! Turns a graph's JSON into nodes. The graphs inside `no_grad` and `autocast` are inlined.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::Value as Json;

use super::schema::{self, Metadata, Size, TensorMeta, Union};
use super::{aliases, formula};
use crate::error::{Result, error, printable};
use crate::graph::{Arg, Expr, Graph, Id, Kind, Line, ModuleCall, Node, Origin, TensorType, Type};

#[derive(Default)]
pub struct Reader {
    pub graph: Graph,
    formulas: HashMap<String, Expr>,
    origins: HashMap<Metadata, Rc<Origin>>,
}

/// What the names of one graph stand for.
pub type Names = HashMap<String, Arg>;

pub fn malformed(what: &str) -> crate::Error {
    error!("corrupt program: {}; export it again", printable(what))
}

impl Reader {
    pub fn declare(&mut self, graph: &schema::Graph) -> Result<Names> {
        let mut names = Names::new();
        for (name, meta) in &graph.tensor_values {
            let of_type = self.tensor_type(meta)?;
            names.insert(name.clone(), Arg::Value(self.graph.values.add(of_type)));
        }
        let mut scalars: Vec<_> = graph
            .sym_int_values
            .iter()
            .chain(&graph.sym_float_values)
            .chain(&graph.sym_bool_values)
            .collect();
        scalars.sort_by_key(|(name, _)| *name);
        for (name, size) in scalars {
            let arg = match self.size(size)? {
                Expr::Float(bits) => Arg::Float(f64::from_bits(bits)),
                size => self.graph.values.size_arg(&size),
            };
            names.insert(name.clone(), arg);
        }
        Ok(names)
    }

    pub fn read_nodes(&mut self, graph: &schema::Graph, names: &mut Names) -> Result<()> {
        for node in &graph.nodes {
            let target = node.target.trim_start_matches("torch.ops.");
            let op = match target.strip_prefix("aten.") {
                Some(overloaded) => overloaded.split('.').next().unwrap_or_default(),
                None => target,
            };
            if let "higher_order.wrap_with_set_grad_enabled" | "higher_order.wrap_with_autocast" =
                op
            {
                self.inline(node, names)?;
                continue;
            }
            let named = |input: &schema::NamedArgument| {
                Ok((input.name.clone(), argument(&input.arg, names)?))
            };
            let args: Vec<_> = node.inputs.iter().map(named).collect::<Result<_>>()?;
            let mut outputs = flat(&node.outputs, names)?
                .iter()
                .filter_map(Arg::id)
                .collect::<Vec<_>>();
            if op == "_assert_scalar"
                && let Some(Type::Size(condition)) = args
                    .first()
                    .and_then(|(_, arg)| arg.id())
                    .map(|id| self.graph.values.get(id))
            {
                self.graph.guards.push(condition);
            }
            // A size is worked out where it is needed, from its formula.
            outputs.retain(|&id| !matches!(self.graph.values.get(id), Type::Size(_)));
            if !outputs.is_empty() {
                let origin = self.origin(&node.metadata);
                self.graph.nodes.push(Node {
                    op: aliases::usual_name(op),
                    args,
                    outputs,
                    origin,
                });
            }
        }
        Ok(())
    }

    fn inline(&mut self, node: &schema::Node, names: &mut Names) -> Result<()> {
        let at = node
            .inputs
            .iter()
            .position(|input| input.arg.contains_key("as_graph"))
            .ok_or_else(|| malformed(&node.target))?;
        let inner = schema::Graph::deserialize(&node.inputs[at].arg["as_graph"]["graph"])
            .map_err(|_| malformed(&node.target))?;
        let mut inner_names = self.declare(&inner)?;
        for (parameter, given) in inner.inputs.iter().zip(&node.inputs[at + 1..]) {
            inner_names.extend(
                names_in(parameter)
                    .into_iter()
                    .zip([argument(&given.arg, names)?]),
            );
        }
        self.read_nodes(&inner, &mut inner_names)?;
        let has_no_grad = node.target.ends_with("grad_enabled")
            && argument(&node.inputs[0].arg, names)? == Arg::Bool(false);
        let results = flat(&inner.outputs, &inner_names)?;
        for (name, mut result) in node.outputs.iter().flat_map(names_in).zip(results) {
            if let (true, Some(id), Some(last)) =
                (has_no_grad, result.id(), self.graph.nodes.last())
                && self.graph.values.tensor(id).is_some()
            {
                let detached = self.graph.values.add_like(id);
                self.graph
                    .nodes
                    .push(last.like("detach", [("self", result)], detached));
                result = Arg::Value(detached);
            }
            names.insert(name, result);
        }
        Ok(())
    }

    fn tensor_type(&mut self, meta: &TensorMeta) -> Result<Type> {
        let shape = meta
            .sizes
            .iter()
            .map(|size| self.size(size))
            .collect::<Result<_>>()?;
        let mut next_stride = Some(1i64);
        let is_contiguous = meta
            .sizes
            .iter()
            .zip(&meta.strides)
            .rev()
            .all(|(size, stride)| {
                let fits = size.hint() == Some(1) || stride.hint() == next_stride;
                next_stride = next_stride
                    .zip(size.hint())
                    .map(|(stride, len)| stride.saturating_mul(len));
                fits
            });
        let tensor = |kind| {
            Type::Tensor(TensorType {
                kind,
                shape,
                dtype: meta.dtype,
                is_contiguous,
            })
        };
        Ok(Kind::of_dtype(meta.dtype).map_or(Type::Foreign, tensor))
    }

    fn size(&mut self, size: &Size) -> Result<Expr> {
        let Some(symbolic) = &size.as_expr else {
            let int = size.as_int.or(size.as_bool.map(i64::from)).map(Expr::Int);
            return int
                .or(size.as_float.map(|float| Expr::Float(float.to_bits())))
                .ok_or_else(|| malformed("a size"));
        };
        let text = &symbolic.expr_str;
        if !self.formulas.contains_key(text) {
            // Whatever needs a formula that is not understood is refused as depending on values.
            let unknown = || Expr::Symbol(format!("unknown {}", self.formulas.len()).into());
            let expr = formula::parse(text, &|_, _| None).unwrap_or_else(unknown);
            if let (Expr::Symbol(name), Some(hint)) = (&expr, size.hint()) {
                self.graph.hints.insert(name.clone(), hint);
            }
            self.formulas.insert(text.clone(), expr);
        }
        Ok(self.formulas[text].clone())
    }

    fn origin(&mut self, metadata: &Metadata) -> Rc<Origin> {
        static FRAME: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"File "([^"\n]*)", line ([0-9]+), in [^\n]*\n {4}([^\n]*)"#)
                .expect("a valid pattern")
        });
        static CALL: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"^(.*),([^,]*),([^,]*)$").expect("a valid pattern"));
        if let Some(known) = self.origins.get(metadata) {
            return known.clone();
        }
        let line = |frame: regex::Captures<'_>| {
            let file = frame[1]
                .rsplit(['/', '\\'])
                .next()
                .unwrap_or_default()
                .into();
            let is_torchs = frame[1].split(['/', '\\']).any(|folder| folder == "torch");
            Rc::new(Line {
                file,
                is_torchs,
                number: frame[2].parse().unwrap_or(0),
                text: frame[3].trim().into(),
            })
        };
        let call = |entry: &str| {
            let parts = CALL
                .captures(entry)
                .filter(|parts| !parts[2].starts_with("_empty_nn_module_stack"))?;
            Some(ModuleCall {
                key: parts[1].into(),
                path: parts[2].into(),
                class: parts[3].into(),
            })
        };
        let origin = Rc::new(Origin {
            calls: metadata
                .nn_module_stack
                .split(';')
                .filter_map(call)
                .collect(),
            lines: FRAME
                .captures_iter(&metadata.stack_trace)
                .map(line)
                .collect(),
        });
        self.origins.insert(metadata.clone(), origin.clone());
        origin
    }
}

/// Lists are opened, so there is one argument for each name.
pub fn flat(unions: &[Union], names: &Names) -> Result<Vec<Arg>> {
    let mut args = Vec::new();
    for union in unions {
        match argument(union, names)? {
            Arg::List(items) => args.extend(items),
            one => args.push(one),
        }
    }
    Ok(args)
}

fn names_in(union: &Union) -> Vec<String> {
    let name = |item: &Json| {
        item.get("name")
            .or(item.get("as_name"))
            .and_then(Json::as_str)
            .unwrap_or_default()
            .to_owned()
    };
    match union.values().next() {
        Some(Json::Array(items)) => items.iter().map(name).collect(),
        other => other.map(name).into_iter().collect(),
    }
}

pub fn argument(union: &Union, names: &Names) -> Result<Arg> {
    let (kind, value) = union
        .first_key_value()
        .ok_or_else(|| malformed("an empty argument"))?;
    of_kind(kind, value, names)
}

fn of_kind(kind: &str, value: &Json, names: &Names) -> Result<Arg> {
    let named = |name: &str| {
        names
            .get(name)
            .cloned()
            .ok_or_else(|| malformed(&format!("{name} is not defined")))
    };
    let is_float = kind.starts_with("as_float");
    Ok(match value {
        _ if [
            "as_none",
            "as_device",
            "as_layout",
            "as_memory_format",
            "as_graph",
        ]
        .contains(&kind) =>
        {
            Arg::None
        }
        Json::Null => Arg::None,
        Json::Bool(flag) => Arg::Bool(*flag),
        Json::Number(number) => match number.as_i64().filter(|_| !is_float) {
            Some(int) => Arg::Int(int),
            None => Arg::Float(number.as_f64().unwrap_or(f64::NAN)),
        },
        // JSON has no infinities, so they are spelt out.
        Json::String(text) if is_float => Arg::Float(text.parse().map_err(|_| malformed(text))?),
        Json::String(name) if kind == "as_name" || kind == "name" => named(name)?,
        Json::String(text) => Arg::Text(text.clone()),
        Json::Array(items) => Arg::List(
            items
                .iter()
                .map(|item| of_kind(kind, item, names))
                .collect::<Result<_>>()?,
        ),
        Json::Object(fields) => match fields.iter().next() {
            Some((kind, value)) if fields.len() == 1 => of_kind(kind, value, names)?,
            _ => Arg::Text(kind.into()),
        },
    })
}

pub fn id_of(arg: &Json, names: &Names) -> Option<Id> {
    of_kind("", arg, names).ok()?.id()
}
