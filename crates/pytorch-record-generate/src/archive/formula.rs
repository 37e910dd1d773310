//! Parses the two spellings of a size: SymPy's calls, and the Python of a guard.

use std::sync::LazyLock;

use regex::Regex;

use crate::graph::{Expr, Func};

const DEEPEST: usize = 200;

/// Python's binary operators, from the loosest.
const OPERATORS: [&[(&str, Func)]; 6] = [
    &[("or", Func::Or)],
    &[("and", Func::And)],
    &[
        ("==", Func::Eq),
        ("!=", Func::Ne),
        ("<", Func::Lt),
        ("<=", Func::Le),
        (">", Func::Gt),
        (">=", Func::Ge),
    ],
    &[("+", Func::Add), ("-", Func::Add)],
    &[
        ("*", Func::Mul),
        ("//", Func::FloorDiv),
        ("/", Func::TrueDiv),
        ("%", Func::Mod),
    ],
    &[("**", Func::Pow)],
];

const FUNCTIONS: [(Func, &[&str]); 23] = [
    (Func::Add, &["Add"]),
    (Func::Mul, &["Mul"]),
    (Func::FloorDiv, &["FloorDiv", "CleanDiv"]),
    (Func::Mod, &["Mod", "PythonMod"]),
    (Func::Max, &["Max", "max", "torch.sym_max"]),
    (Func::Min, &["Min", "min", "torch.sym_min"]),
    (Func::Pow, &["Pow", "PowByNatural", "FloatPow"]),
    (Func::Abs, &["Abs", "abs"]),
    (Func::TrueDiv, &["IntTrueDiv", "FloatTrueDiv", "Rational"]),
    (Func::ToFloat, &["ToFloat", "float", "torch.sym_float"]),
    (
        Func::Sqrt,
        &["OpaqueUnaryFn_sqrt", "math.sqrt", "torch._sym_sqrt"],
    ),
    (Func::Floor, &["FloorToInt", "floor", "math.floor"]),
    (Func::Ceil, &["CeilToInt", "ceiling", "math.ceil"]),
    (Func::Trunc, &["TruncToInt", "math.trunc", "int"]),
    (Func::Eq, &["Equality", "Eq"]),
    (Func::Ne, &["Unequality", "Ne"]),
    (Func::Lt, &["StrictLessThan"]),
    (Func::Le, &["LessThan"]),
    (Func::Gt, &["StrictGreaterThan"]),
    (Func::Ge, &["GreaterThan"]),
    (Func::And, &["And"]),
    (Func::Or, &["Or"]),
    (Func::Not, &["Not"]),
];

/// Gives the size that a guard names, from an input's name and a dimension.
pub type InputSize<'a> = &'a dyn Fn(&str, usize) -> Option<Expr>;

struct Parser<'a> {
    tokens: &'a [&'a str],
    input_size: InputSize<'a>,
    depth: usize,
}

pub fn parse(text: &str, input_size: InputSize<'_>) -> Option<Expr> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?-u)L(\[[ -Z^-~]*\])+\.size\(\)\[\d+\]|'[ -&(-~]*'|\d+(\.\d*)?(e[-+]?\d+)?|[\w.]+|[=!<>]=|//|\*\*|[!-~]")
            .expect("a valid pattern")
    });
    let tokens: Vec<_> = TOKEN.find_iter(text).map(|token| token.as_str()).collect();
    let mut parser = Parser {
        tokens: &tokens,
        input_size,
        depth: 0,
    };
    parser.binary(0).filter(|_| parser.tokens.is_empty())
}

fn negated(expr: Expr) -> Expr {
    match expr {
        Expr::Int(value) => Expr::Int(-value),
        _ => Func::Mul.of([Expr::Int(-1), expr]),
    }
}

fn number(text: &str) -> Option<Expr> {
    let float = || text.parse::<f64>().ok().filter(|float| float.is_finite());
    text.parse()
        .ok()
        .map(Expr::Int)
        .or_else(|| Some(Expr::Float(float()?.to_bits())))
}

impl<'a> Parser<'a> {
    fn take(&mut self, token: &str) -> bool {
        let is_next = self.tokens.first() == Some(&token);
        self.tokens = &self.tokens[usize::from(is_next)..];
        is_next
    }

    fn next(&mut self) -> Option<&'a str> {
        self.tokens.split_off_first().copied()
    }

    fn binary(&mut self, level: usize) -> Option<Expr> {
        let Some(operators) = OPERATORS.get(level) else {
            self.depth += 1;
            let atom = (self.depth < DEEPEST).then(|| self.atom())?;
            self.depth -= 1;
            return atom;
        };
        let mut left = self.binary(level + 1)?;
        for _ in 0..DEEPEST {
            let Some(&(token, func)) = operators.iter().find(|(token, _)| self.take(token)) else {
                return Some(left);
            };
            let right = self.binary(level + 1)?;
            left = func.of([left, if token == "-" { negated(right) } else { right }]);
        }
        None
    }

    fn atom(&mut self) -> Option<Expr> {
        match self.next()? {
            "(" => self.binary(0).filter(|_| self.take(")")),
            "-" => self.binary(OPERATORS.len()).map(negated),
            "not" => Some(Func::Not.of([self.binary(2)?])),
            "true" | "True" => Some(Expr::Int(1)),
            source if source.starts_with("L[") => {
                let (name, dim) = source.strip_prefix("L[")?.split_once(".size()[")?;
                let name = name.replacen(']', "", 1).replace('\'', "");
                (self.input_size)(&name, dim.strip_suffix(']')?.parse().ok()?)
            }
            name if self.take("(") => self.call(name),
            text => number(text),
        }
    }

    fn call(&mut self, name: &str) -> Option<Expr> {
        if let "Symbol" | "Float" = name {
            let text = self.next()?.trim_matches('\'');
            // Assumptions and a precision follow.
            while self.next()? != ")" {}
            return if name == "Symbol" {
                Some(Expr::Symbol(text.into()))
            } else {
                number(text)
            };
        }
        let mut operands = vec![self.binary(0)?];
        while self.take(",") {
            operands.push(self.binary(0)?);
        }
        self.take(")").then_some(())?;
        if let "Integer" | "Identity" = name {
            return operands.pop();
        }
        let (func, _) = FUNCTIONS.iter().find(|(_, names)| names.contains(&name))?;
        func.arity()
            .is_none_or(|arity| arity == operands.len())
            .then(|| func.of(operands))
    }
}
