//! The crate as the router uses it: plans in, events and masks out.

mod calls;
mod channels;
mod families;
mod grammars;
mod history;
mod model;
mod schemas;
mod text;
