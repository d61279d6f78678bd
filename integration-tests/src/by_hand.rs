//! Shards and a router started without the launcher.

use std::path::PathBuf;

use tempfile::TempDir;

use crate::{Launch, Server};

/// The processes of one model, and the folder of their sockets.
pub struct Group {
    model: PathBuf,
    world_size: usize,
    sockets: TempDir,
}

impl Group {
    pub fn new(model: PathBuf, world_size: usize) -> Self {
        Self { model, world_size, sockets: TempDir::new().unwrap() }
    }

    pub fn socket(&self, rank: usize) -> PathBuf {
        self.sockets.path().join(format!("shard-{rank}"))
    }

    pub fn shard(&self, rank: usize) -> Launch {
        let place = [format!("--rank={rank}"), format!("--world-size={}", self.world_size)];
        let launch = Launch::bare().args(["shard", "--threads=1"]).args(place).env("DEVICE", "cpu");
        launch.with(|command| {
            command.arg("--model-path").arg(&self.model).arg("--socket").arg(self.socket(rank))
        })
    }

    pub fn spawn_shards(&self) -> Vec<Server> {
        (0..self.world_size).map(|rank| self.shard(rank).spawn()).collect()
    }

    pub fn router(&self) -> Launch {
        let sockets = (0..self.world_size).flat_map(|rank| ["--shard-socket".into(), self.socket(rank)]);
        let launch = Launch::bare().args(["router", "--port=0", "--drain-delay=0"]).args(sockets);
        launch.with(|command| command.arg("--model-path").arg(&self.model))
    }
}
