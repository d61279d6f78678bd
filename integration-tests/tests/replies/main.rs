//! Tool calls, reasoning and structured output from the real server, and `tengen chat` as its client.

mod anthropic;
mod chat;
mod faults;
mod granite;
mod mock;
mod puppet;
mod responses;
mod structured;
mod terminal;
mod tools;
