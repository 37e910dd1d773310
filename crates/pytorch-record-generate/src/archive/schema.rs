//! The parts of `torch.export`'s JSON that are read, in schema 8.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::Value as Json;

pub const MAJOR_VERSION: u32 = 8;

#[derive(Deserialize)]
pub struct Program {
    pub graph_module: GraphModule,
    #[serde(default)]
    pub range_constraints: BTreeMap<String, Bounds>,
    /// Early versions of torch do not save them.
    pub guards_code: Option<Vec<String>>,
    pub schema_version: Version,
}

#[derive(Deserialize, Default)]
pub struct Facts {
    /// The inputs and dimensions at whose size 1 the model does something else than its graph.
    pub above_one: Vec<(usize, usize)>,
    /// The traces' name for each positional argument.
    #[serde(default)]
    pub traced_names: HashMap<String, String>,
}

#[derive(Deserialize)]
pub struct Version {
    pub major: u32,
}

#[derive(Deserialize)]
pub struct Bounds {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    pub module_call_graph: Vec<ModuleEntry>,
}

/// An object with one key, which names its kind.
pub type Union = BTreeMap<String, Json>;

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Union>,
    pub outputs: Vec<Union>,
    pub nodes: Vec<Node>,
    pub tensor_values: BTreeMap<String, TensorMeta>,
    #[serde(default)]
    pub sym_int_values: HashMap<String, Size>,
    #[serde(default)]
    pub sym_bool_values: HashMap<String, Size>,
    #[serde(default)]
    pub sym_float_values: HashMap<String, Size>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Union>,
    #[serde(default)]
    pub metadata: Metadata,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Union,
}

#[derive(Deserialize, Default, Clone, PartialEq, Eq, Hash)]
#[serde(default)]
pub struct Metadata {
    pub stack_trace: String,
    pub nn_module_stack: String,
}

#[derive(Deserialize)]
pub struct TensorMeta {
    pub dtype: u32,
    #[serde(default)]
    pub requires_grad: bool,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
}

#[derive(Deserialize)]
pub struct Size {
    pub as_int: Option<i64>,
    pub as_float: Option<f64>,
    pub as_bool: Option<bool>,
    pub as_expr: Option<Symbolic>,
}

#[derive(Deserialize)]
pub struct Symbolic {
    pub expr_str: String,
    pub hint: Option<Box<Size>>,
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<Union>,
    pub output_specs: Vec<Union>,
}

#[derive(Deserialize)]
pub struct ModuleEntry {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub struct CallSignature {
    pub in_spec: String,
    pub out_spec: String,
    pub forward_arg_names: Option<Vec<String>>,
}

/// How a nest of tuples and dicts is flattened.
#[derive(Deserialize)]
pub struct TreeSpec {
    pub r#type: Option<String>,
    pub context: Json,
    pub children_spec: Vec<TreeSpec>,
}

#[derive(Deserialize)]
pub struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}

impl Size {
    /// Its value in the sample.
    pub fn hint(&self) -> Option<i64> {
        self.as_int
            .or_else(|| self.as_expr.as_ref()?.hint.as_ref()?.as_int)
    }
}

impl TreeSpec {
    pub fn parse(text: &str) -> Option<Self> {
        let (_protocol, spec): (u32, Self) = serde_json::from_str(text).ok()?;
        Some(spec)
    }

    /// The keys and positions that lead to each leaf.
    pub fn paths(&self) -> Vec<Vec<String>> {
        if self.r#type.is_none() {
            return vec![Vec::new()];
        }
        let context: Json = self
            .context
            .as_str()
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default();
        // A dataclass lists its fields first.
        let keys = if context[0].is_array() {
            &context[0]
        } else {
            &context
        };
        let mut paths = Vec::new();
        for (position, child) in self.children_spec.iter().enumerate() {
            let step = match &keys[position] {
                Json::String(key) => key.clone(),
                Json::Number(key) => key.to_string(),
                _ => position.to_string(),
            };
            paths.extend(
                child
                    .paths()
                    .into_iter()
                    .map(|rest| [vec![step.clone()], rest].concat()),
            );
        }
        paths
    }
}
