//! Rewrites a parse tree, so that every block spends from the budget and every action prints as in Ollama.

use std::collections::HashSet;

use gotmpl::parse::{ActionNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos};

use super::functions::{PRINT, SPEND};

/// Also adds the names of the fields that the tree reads to `fields`.
pub(super) fn instrument(list: &mut ListNode, fields: &mut HashSet<String>) {
    let mut cost = 1;
    for node in &mut list.nodes {
        cost += 1;
        match node {
            Node::Action(action) => {
                cost += visit_pipe(&action.pipe, fields);
                if action.pipe.decl.is_empty() {
                    action.pipe.commands.push(call(action.pos, PRINT, None));
                }
            }
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                cost += visit_pipe(&branch.pipe, fields);
                instrument(&mut branch.body, fields);
                branch.else_body.iter_mut().for_each(|body| instrument(body, fields));
            }
            Node::Template(call) => cost += call.pipe.as_ref().map_or(0, |pipe| visit_pipe(pipe, fields)),
            Node::List(list) => instrument(list, fields),
            Node::Define(define) => instrument(&mut define.body, fields),
            Node::Text(_) | Node::Break(_) | Node::Continue(_) => {}
        }
    }
    let pos = list.pos;
    let commands = vec![call(pos, SPEND, Some(Expr::Number(pos, Number::Int(cost))))];
    let pipe = PipeNode { pos, decl: Vec::new(), commands, is_assign: false };
    list.nodes.insert(0, Node::Action(ActionNode { pos, pipe }));
}

fn call(pos: Pos, function: &str, argument: Option<Expr>) -> CommandNode {
    CommandNode { pos, args: [Expr::Identifier(pos, function.into())].into_iter().chain(argument).collect() }
}

/// Collects the field names, and counts the expressions.
fn visit_pipe(pipe: &PipeNode, fields: &mut HashSet<String>) -> i64 {
    pipe.commands.iter().flat_map(|command| &command.args).map(|expr| visit_expr(expr, fields)).sum()
}

fn visit_expr(expr: &Expr, fields: &mut HashSet<String>) -> i64 {
    if let Expr::Field(_, names) | Expr::Variable(_, _, names) | Expr::Chain(_, _, names) = expr {
        fields.extend(names.iter().map(|name| name.to_lowercase()));
    }
    1 + match expr {
        Expr::Pipe(_, pipe) => visit_pipe(pipe, fields),
        Expr::Chain(_, inner, _) => visit_expr(inner, fields),
        _ => 0,
    }
}
