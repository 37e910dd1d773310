//! Turns each call into statements, and the calls of a struct into its methods.

mod loops;
mod methods;
mod operands;
pub mod sizes;

use std::collections::HashMap;
use std::rc::Rc;

pub use methods::Method;

use crate::code::{self, list, moved};
use crate::graph::{Graph, Id, Line, Node, Type, Values};
use crate::lower::{self, Refusal};
use crate::model::{Call, Item, Model, ModuleId, ROOT, layers};
use crate::print::variables;

#[derive(Clone)]
pub struct Statement {
    pub form: Form,
    pub outputs: Vec<Id>,
    pub code: String,
    /// The Python that it comes from.
    pub line: Option<Rc<Line>>,
    /// What to call each output if the Python does not say.
    pub labels: Vec<Option<String>>,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Form {
    /// Several outputs are a tuple.
    Let,
    LetMut,
    LetArray,
    /// With its type spelt out.
    Todo,
    Plain,
    /// `let output = if code {`, up to the `Else`, which has the output.
    If,
    Else,
    Return,
}

#[derive(Clone, Default)]
pub struct Body {
    pub inputs: Vec<Id>,
    pub statements: Vec<Statement>,
    pub outputs: Vec<Id>,
}

/// A statement that calls a method of a list's element, before loops are found.
struct ElementCall {
    list: ModuleId,
    index: usize,
    method: String,
    /// Whether the method takes a trace's scope, as a layer's does not.
    is_traced: bool,
    args: Vec<Id>,
}

struct Draft {
    statement: Statement,
    element: Option<ElementCall>,
}

/// What a caller needs to know of a call.
#[derive(Clone, Default)]
struct Signature {
    method: String,
    inputs: Vec<Id>,
    outputs: Vec<Id>,
}

pub struct Compiled {
    /// By struct.
    pub methods: Vec<Vec<Method>>,
    pub refusals: Vec<Refusal>,
}

struct Compiler<'a> {
    graph: &'a Graph,
    model: &'a Model,
    calls: &'a [Call],
    signatures: Vec<Signature>,
    /// The last node that reads each value. The model's outputs are read after all.
    last_use: HashMap<Id, usize>,
    sizes: sizes::Dimensions,
    refusals: Vec<Refusal>,
    /// What each value is called where it is made.
    first_names: HashMap<Id, String>,
}

impl Statement {
    pub fn new(form: Form, outputs: Vec<Id>, code: String) -> Self {
        Self {
            form,
            outputs,
            code,
            line: None,
            labels: Vec::new(),
        }
    }

    pub fn labelled(self, label: &str) -> Self {
        Self {
            labels: vec![Some(label.into())],
            ..self
        }
    }
}

pub fn compile(graph: &Graph, model: &Model, calls: &[Call]) -> Compiled {
    let uses = graph
        .nodes
        .iter()
        .enumerate()
        .flat_map(|(number, node)| node.operands().into_iter().map(move |id| (id, number)));
    let mut compiler = Compiler {
        graph,
        model,
        calls,
        signatures: vec![Signature::default(); calls.len()],
        last_use: uses
            .chain(graph.outputs.iter().map(|output| (output.id, usize::MAX)))
            .collect(),
        sizes: sizes::Dimensions::of(graph),
        refusals: Vec::new(),
        first_names: HashMap::new(),
    };
    let mut methods: Vec<_> = model.structs.iter().map(|_| Vec::new()).collect();
    for number in model.structs_from_root().into_iter().rev() {
        let own =
            (0..calls.len()).filter(|&call| model.struct_of(calls[call].module) == Some(number));
        let bodies: Vec<_> = own
            .map(|call| (call, compiler.body(&calls[call])))
            .collect();
        for (call, body) in &bodies {
            compiler.signatures[*call] = Signature {
                method: String::new(),
                inputs: body.inputs.clone(),
                outputs: body.outputs.clone(),
            };
        }
        methods[number] =
            methods::group(&model.structs[number], model, &graph.values, calls, bodies);
        for method in &methods[number] {
            for one in &method.uses {
                compiler.signatures[one.call]
                    .method
                    .clone_from(&method.name);
            }
        }
    }
    compiler.refusals.sort_by_key(|refusal| refusal.node);
    Compiled {
        methods,
        refusals: compiler.refusals,
    }
}

impl Compiler<'_> {
    fn body(&mut self, call: &Call) -> Body {
        let drafts = call.items.iter().map(|item| match *item {
            Item::Node(number) => self.operation(call, number),
            Item::Call(inner) => self.method_call(call, inner),
        });
        let drafts: Vec<_> = drafts.collect();
        let escapes = |id: Id| {
            self.last_use
                .get(&id)
                .is_some_and(|&last| last >= call.nodes.end)
        };
        let statements = loops::roll(
            drafts,
            call.module,
            self.model,
            &self.graph.values,
            &escapes,
        );
        let mut body =
            operands::complete(statements, call.module, self.model, self.graph, &escapes);
        sizes::define(
            &mut body,
            &self.sizes,
            &self.graph.values,
            call.module == ROOT,
        );
        for statement in body
            .statements
            .iter_mut()
            .filter(|statement| statement.labels.is_empty())
        {
            statement.labels = statement
                .outputs
                .iter()
                .map(|&output| self.first_name(output))
                .collect();
        }
        for (id, name) in variables::assigned(&body) {
            self.first_names.entry(id).or_insert(name);
        }
        body
    }

    fn first_name(&self, id: Id) -> Option<String> {
        match self.graph.values.members(id).first() {
            Some(&member) => self.first_name(member).map(|name| {
                if name.ends_with('s') {
                    name
                } else {
                    name + "s"
                }
            }),
            None => self.first_names.get(&id).cloned(),
        }
    }

    fn operation(&mut self, call: &Call, number: usize) -> Draft {
        let node = &self.graph.nodes[number];
        let line = node.origin.line_at(call.depth).cloned();
        if let Some((layer, input)) = self.layer_at(node, call.module) {
            return self.call_of(
                call.module,
                layer,
                &Signature {
                    method: "forward".into(),
                    inputs: vec![input],
                    outputs: node.outputs.clone(),
                },
                line,
            );
        }
        let lowered = lower::lower(node, self.graph, &self.sizes).map(|code| Statement {
            labels: label(node),
            ..Statement::new(Form::Let, node.outputs.clone(), code)
        });
        let statement = lowered.unwrap_or_else(|reason| {
            let refusal = Refusal::new(number, node, &reason);
            let operands = node
                .operands()
                .into_iter()
                .filter(|&id| self.graph.values.tensor(id).is_some())
                .map(|id| format!("let _ = &{};", code::borrowed(id)));
            let todo = format!(
                "{{ {} todo!(\"{{}}\", {:?}) }}",
                operands.collect::<String>(),
                refusal.to_string()
            );
            self.refusals.push(refusal);
            Statement::new(Form::Todo, node.outputs.clone(), todo)
        });
        Draft {
            statement: Statement { line, ..statement },
            element: None,
        }
    }

    /// The layer of `owner` that runs a node, and its input.
    fn layer_at(&self, node: &Node, owner: ModuleId) -> Option<(ModuleId, Id)> {
        let module = self
            .model
            .find(&node.origin.module()?.path)
            .filter(|&module| self.model.way(owner, module).is_some())?;
        let (layer, input) = (
            self.model[module].layer.as_ref()?,
            node.arg(layers::input_of(node)).id()?,
        );
        let rank = self.graph.values.tensor(input)?.shape.len();
        (rank > 0 && layer.rank.is_none_or(|only| only == rank)).then_some((module, input))
    }

    fn method_call(&self, call: &Call, inner: usize) -> Draft {
        let line = self.graph.nodes[self.calls[inner].nodes.start]
            .origin
            .line_at(call.depth)
            .cloned();
        self.call_of(
            call.module,
            self.calls[inner].module,
            &self.signatures[inner],
            line,
        )
    }

    fn call_of(
        &self,
        owner: ModuleId,
        module: ModuleId,
        signature: &Signature,
        line: Option<Rc<Line>>,
    ) -> Draft {
        let (
            model,
            Signature {
                method,
                inputs,
                outputs,
            },
        ) = (self.model, signature.clone());
        let is_traced = model[module].layer.is_none();
        let scope =
            is_traced.then(|| format!("&trace.at({:?})", model.relative_path(owner, module)));
        let access = model
            .access(owner, module)
            .expect("a method calls only its own modules");
        let code = format!(
            "{access}.{method}({})",
            list(inputs.iter().copied().map(moved).chain(scope))
        );
        let is_named =
            model[module].name.starts_with(char::is_alphabetic) && is_traced && outputs.len() == 1;
        let labels =
            Vec::from_iter(is_named.then(|| Some(format!("{}_output", model[module].name))));
        let list = model[module]
            .parent
            .filter(|&parent| model.struct_of(parent).is_none());
        let element = list
            .zip(model[module].name.parse().ok())
            .map(|(list, index)| ElementCall {
                list,
                index,
                method,
                is_traced,
                args: inputs,
            });
        Draft {
            statement: Statement {
                line,
                labels,
                ..Statement::new(Form::Let, outputs, code)
            },
            element,
        }
    }
}

/// For results that are not named after what they are made from.
fn label(node: &Node) -> Vec<Option<String>> {
    let label = match node.op.as_str() {
        "scaled_dot_product_attention" => "attended",
        "arange" => "positions",
        "softmax" => "weights",
        _ => return Vec::new(),
    };
    vec![Some(label.into())]
}

pub fn type_name(values: &Values, id: Id) -> String {
    match values.get(id) {
        Type::Tensor(tensor) => tensor.kind.tensor_type(tensor.rank()),
        Type::Size(size) if size.is_float() => "f64".into(),
        Type::Size(_) => "usize".into(),
        Type::List(members) => format!("Vec<{}>", type_name(values, members[0])),
        Type::Device => "Device".into(),
        Type::Foreign => "()".into(),
    }
}

pub fn is_copy(values: &Values, id: Id) -> bool {
    matches!(values.get(id), Type::Size(_) | Type::Foreign)
}

/// `.clone()`, unless the value needs none.
pub fn clone_of(values: &Values, id: Id) -> &'static str {
    if is_copy(values, id) { "" } else { ".clone()" }
}
