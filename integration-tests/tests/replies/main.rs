//! Tool calls, reasoning and structured output from the real server, and `tengen chat` as its client.

mod chat;
mod granite;
mod mock;
mod puppet;
mod structured;
mod terminal;
mod tools;
