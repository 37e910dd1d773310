//! Identifiers. Text from an archive becomes one only through here.

use std::collections::HashSet;

use heck::{ToSnakeCase, ToUpperCamelCase};

const LONGEST: usize = 60;

/// What generated code imports, what the loader takes for Burn's own layers, and Rust's prelude.
const TAKEN_TYPES: &str = "BatchNorm BiGru BiLstm BiRnn Bool Box Clone Config Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d \
    ConvTranspose3d CrossAttention Debug Default DeformConv2d Device Dropout Embedding Err Float GateController GroupNorm Gru Initializer \
    InstanceNorm Int LayerNorm Linear LoadArgs Lstm Module MultiHeadAttention None Ok Option Output PRelu Param ParamId Path \
    PositionWiseFeedForward Record Result RmsNorm Rnn RotaryEncoding Scope Self Shape Some String SwiGlu Tensor TensorData Trace \
    TransformerDecoder TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer Vec";

/// `derive(Module)` makes a variable of each field, beside these of its own.
pub const OF_THE_DERIVE: [&str; 2] = ["device", "mapper"];

pub fn is_identifier(text: &str) -> bool {
    let is_plain = text
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_plain && text.len() <= LONGEST && text != "gen" && syn::parse_str::<syn::Ident>(text).is_ok()
}

fn ascii_words(text: &str) -> String {
    text.chars()
        .take(LONGEST - 12)
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '_' })
        .collect()
}

/// For a variable, a field or a file.
pub fn snake(text: &str) -> String {
    let name = ascii_words(text).to_snake_case();
    match name.chars().next() {
        None => "value".into(),
        Some('0'..='9') => format!("item_{name}"),
        _ if is_identifier(&name) => name,
        _ => name + "_",
    }
}

/// For a struct.
pub fn camel(class: &str) -> String {
    let python = class.rsplit('.').next().unwrap_or(class);
    let is_camel =
        is_identifier(python) && python.starts_with(char::is_uppercase) && !python.contains('_');
    let name = if is_camel {
        python.into()
    } else {
        ascii_words(python).to_upper_camel_case()
    };
    let is_taken = TAKEN_TYPES.split_whitespace().any(|taken| taken == name)
        || name.ends_with("Config")
        || name.ends_with("Options");
    match name.chars().next() {
        Some('A'..='Z') if !is_taken => name,
        _ if class.starts_with("torch.") => format!("Torch{name}"),
        _ => format!("Custom{name}"),
    }
}

/// Names that are in use in one scope.
#[derive(Default, Clone)]
pub struct Taken(HashSet<String>);

impl Taken {
    pub fn of(names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }

    /// `wanted`, or else that with the first free number.
    pub fn claim(&mut self, wanted: &str) -> String {
        let is_type = wanted.starts_with(char::is_uppercase);
        let numbered = (2..).map(|number| match is_type {
            true => format!("{wanted}{number}"),
            false => format!("{}_{number}", wanted.trim_end_matches('_')),
        });
        let name = [wanted.to_owned()]
            .into_iter()
            .chain(numbered)
            .find(|name| !self.0.contains(name))
            .expect("the numbers never end");
        self.0.insert(name.clone());
        name
    }

    pub fn release(&mut self, name: &str) {
        self.0.remove(name);
    }
}
