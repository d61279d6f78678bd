//! The tree of a parsed template.

use std::sync::Arc;

pub(crate) type Name = Arc<str>;
pub(crate) type Body = Vec<Statement>;

pub(crate) struct Statement {
    pub line: u16,
    pub kind: Kind,
}

pub(crate) enum Kind {
    Text(String),
    Print(Expr),
    /// Conditions with their bodies, and the `else` body.
    If(Vec<(Expr, Body)>, Body),
    For(Arc<For>),
    Set(Target, Expr),
    /// A `set` block, or with no target a `filter` block.
    Capture(Option<Target>, Vec<Applied>, Body),
    With(Vec<(Target, Expr)>, Body),
    Macro(Arc<Macro>),
    /// A `call` block: its body as the macro `caller`, and the call that gets it.
    Call(Arc<Macro>, Box<Expr>, Arguments),
    Break,
    Continue,
}

pub(crate) struct For {
    pub target: Target,
    pub items: Expr,
    pub condition: Option<Expr>,
    pub body: Body,
    pub otherwise: Body,
    pub recursive: bool,
    /// The body reads `loop.last` or the like, so the condition must run ahead of it.
    pub looks_ahead: bool,
}

pub struct Macro {
    pub(crate) name: Name,
    pub(crate) parameters: Vec<(Name, Option<Expr>)>,
    pub(crate) body: Body,
    /// A macro takes extra arguments only if its body names `varargs`, `kwargs` or `caller`.
    pub(crate) takes_varargs: bool,
    pub(crate) takes_kwargs: bool,
    pub(crate) takes_caller: bool,
}

pub(crate) enum Target {
    Name(Name),
    /// An attribute of a namespace.
    Attribute(Name, Name),
    Tuple(Vec<Target>),
}

pub(crate) enum Expr {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(String),
    Name(Name),
    List(Vec<Expr>),
    Tuple(Vec<Expr>),
    Dict(Vec<(Expr, Expr)>),
    Attribute(Box<Expr>, Name),
    Item(Box<Expr>, Box<Expr>),
    /// Start, stop and step. One that is left out is `None`.
    Slice(Box<Expr>, Box<[Expr; 3]>),
    Call(Box<Expr>, Arguments),
    Filter(Box<Expr>, Applied),
    Test(Box<Expr>, Applied),
    Not(Box<Expr>),
    Negative(Box<Expr>),
    Positive(Box<Expr>),
    /// Applied from the left. A list, because templates add up hundreds of strings in a row.
    Arithmetic(Box<Expr>, Vec<(Operator, Expr)>),
    Compare(Box<Expr>, Vec<(Comparison, Expr)>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Conditional {
        condition: Box<Expr>,
        then: Box<Expr>,
        otherwise: Option<Box<Expr>>,
    },
}

/// A filter or a test, with its arguments.
pub(crate) struct Applied {
    pub name: Name,
    pub arguments: Arguments,
}

pub(crate) type Arguments = Vec<Argument>;

pub(crate) enum Argument {
    Positional(Expr),
    Named(Name, Expr),
    /// `*items`
    Spread(Expr),
    /// `**entries`
    SpreadNamed(Expr),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    FloorDivide,
    Modulo,
    Power,
    Concatenate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    In,
    NotIn,
}
