//! The rules that answer the checker.

use super::Kind;
use super::spelling::Spelling;
use crate::error::bail;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Statement {
    /// About keys. The others are about paths in the model.
    AllowUnused,
    AllowMissing,
    /// Its pattern is a module's path, and no regex.
    FreshModule,
    NormFirst(bool),
    /// Whether the model holds a matrix as `[in, out]`.
    InputsFirst(bool),
    RotaryAsStored,
}

pub const KINDS: &[Kind] = &[
    ("allow_unused", |_| Ok(Statement::AllowUnused.into())),
    ("allow_missing", |_| Ok(Statement::AllowMissing.into())),
    ("fresh_module", |_| Ok(Statement::FreshModule.into())),
    ("norm_first", |fields| {
        Ok(Statement::NormFirst(fields.required("value")?).into())
    }),
    ("inputs_first", |fields| {
        Ok(Statement::InputsFirst(fields.required("value")?).into())
    }),
    ("rotary_as_stored", |fields| {
        match fields.required("rotary_as_stored")? {
            true => Ok(Statement::RotaryAsStored.into()),
            false => bail!(
                Usage,
                "`rotary_as_stored` can only be true; remove the rule instead"
            ),
        }
    }),
];

impl Statement {
    pub(super) fn spelling(self) -> Spelling<'static> {
        match self {
            Self::AllowUnused => Spelling::of("allow_unused"),
            Self::AllowMissing => Spelling::of("allow_missing"),
            Self::FreshModule => Spelling::of("fresh_module"),
            Self::NormFirst(value) => Spelling::of("norm_first").literal("value", value),
            Self::InputsFirst(value) => Spelling::of("inputs_first").literal("value", value),
            Self::RotaryAsStored => Spelling::of("rotary_as_stored").without_pattern(),
        }
    }
}
