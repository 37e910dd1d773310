//! Sizes that depend on the inputs', and conditions on them.

use std::collections::BTreeSet;
use std::rc::Rc;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Expr {
    Int(i64),
    /// The bits of an `f64`.
    Float(u64),
    Symbol(Rc<str>),
    Apply(Func, Rc<[Expr]>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Func {
    Add,
    Mul,
    FloorDiv,
    Mod,
    Max,
    Min,
    Pow,
    Abs,
    TrueDiv,
    ToFloat,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    And,
    Or,
    Not,
}

impl Func {
    pub fn of(self, operands: impl IntoIterator<Item = Expr>) -> Expr {
        Expr::Apply(self, operands.into_iter().collect())
    }

    /// How many operands it takes, if that is fixed.
    pub fn arity(self) -> Option<usize> {
        use Func::*;
        match self {
            Add | Mul | Max | Min | And | Or => None,
            Abs | ToFloat | Sqrt | Floor | Ceil | Trunc | Not => Some(1),
            _ => Some(2),
        }
    }
}

impl Expr {
    pub fn constant(&self) -> Option<i64> {
        match self {
            Self::Int(value) => Some(*value),
            _ => None,
        }
    }

    pub fn operands(&self) -> &[Self] {
        match self {
            Self::Apply(_, operands) => operands,
            _ => &[],
        }
    }

    pub fn is_float(&self) -> bool {
        use Func::*;
        match self {
            Self::Float(_) | Self::Apply(TrueDiv | ToFloat | Sqrt, _) => true,
            Self::Apply(Add | Mul | Max | Min | Pow | Abs, operands) => {
                operands.iter().any(Self::is_float)
            }
            _ => false,
        }
    }

    pub fn is_condition(&self) -> bool {
        use Func::*;
        matches!(
            self,
            Self::Apply(Eq | Ne | Lt | Le | Gt | Ge | And | Or | Not, _)
        )
    }

    /// Whether it can be had only from a tensor that has it.
    pub fn is_unknown(&self) -> bool {
        self.any(&|part| matches!(part, Self::Symbol(name) if name.starts_with("unknown")))
    }

    pub fn any(&self, test: &impl Fn(&Self) -> bool) -> bool {
        test(self) || self.operands().iter().any(|operand| operand.any(test))
    }

    pub fn symbols(&self) -> BTreeSet<Rc<str>> {
        match self {
            Self::Symbol(name) => [name.clone()].into(),
            _ => self.operands().iter().flat_map(Self::symbols).collect(),
        }
    }

    pub fn substitute(&self, replacement: &impl Fn(&str) -> Option<Self>) -> Self {
        match self {
            Self::Symbol(name) => replacement(name).unwrap_or_else(|| self.clone()),
            Self::Apply(func, operands) => func.of(operands
                .iter()
                .map(|operand| operand.substitute(replacement))),
            _ => self.clone(),
        }
    }

    /// As Python would. A condition gives 1 or 0, and a division by zero NaN.
    pub fn evaluate(&self, symbol: &impl Fn(&str) -> f64) -> f64 {
        use Func::*;
        let (func, operands) = match self {
            Self::Int(value) => return *value as f64,
            Self::Float(bits) => return f64::from_bits(*bits),
            Self::Symbol(name) => return symbol(name),
            Self::Apply(func, operands) => (*func, operands),
        };
        let mut values = operands.iter().map(|operand| operand.evaluate(symbol));
        let first = values.next().unwrap_or(f64::NAN);
        let truth = |holds: bool| f64::from(u8::from(holds));
        let combine = |a: f64, b: f64| match func {
            Add => a + b,
            Mul => a * b,
            FloorDiv if b != 0.0 => (a / b).floor(),
            Mod if b != 0.0 => a - b * (a / b).floor(),
            Max => a.max(b),
            Min => a.min(b),
            Pow => a.powf(b),
            TrueDiv => a / b,
            Eq => truth(a == b),
            Ne => truth(a != b && !a.is_nan()),
            Lt => truth(a < b),
            Le => truth(a <= b),
            Gt => truth(a > b),
            Ge => truth(a >= b),
            And => truth(a == 1.0 && b == 1.0),
            Or => truth(a == 1.0 || b == 1.0),
            _ => f64::NAN,
        };
        match func {
            Abs => first.abs(),
            Sqrt => first.sqrt(),
            Floor => first.floor(),
            Ceil => first.ceil(),
            Trunc => first.trunc(),
            Not => truth(first == 0.0),
            _ => values.fold(first, combine),
        }
    }
}
