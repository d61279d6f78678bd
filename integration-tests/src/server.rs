//! Starts a `tengen` process, collects its log, and stops it when dropped.

use std::{
    env,
    ffi::OsStr,
    io::{self, BufRead, BufReader},
    ops::Deref,
    os::unix::process::CommandExt,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, OnceLock},
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{Client, PATIENCE, binary, poll, process};

/// Every flag is also a variable, so a server under test inherits only these.
const INHERITED: [&str; 8] =
    ["PATH", "HOME", "TMPDIR", "HF_", "XDG_CACHE", "SSL_", "CUDA_", "LD_LIBRARY_PATH"];

pub const GPU_DEVICE: &str = if cfg!(feature = "cuda") { "cuda" } else { "cuda-emulated" };

/// A command line for `tengen`.
pub struct Launch(Command);

impl Launch {
    /// Serves a folder or a Hub id on a free loopback port, with one thread for each shard and no
    /// delay before a drain. These are set as variables, so flags override them.
    pub fn model(model: impl AsRef<OsStr>) -> Self {
        Self::bare().env("MODEL_ID", model).env("PORT", "0").env("THREADS", "1").env("DRAIN_DELAY", "0")
    }

    /// `tengen` with no arguments yet.
    pub fn bare() -> Self {
        Self::program(binary())
    }

    /// The binary under another name, or a program that runs it.
    pub fn program(path: impl AsRef<OsStr>) -> Self {
        let inherited =
            |name: &OsStr| INHERITED.iter().any(|start| name.to_string_lossy().starts_with(start));
        let mut command = Command::new(path);
        command.env_clear().envs(env::vars_os().filter(|(name, _)| inherited(name)));
        Self(command)
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Changes anything else about the command.
    pub fn with(mut self, change: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        change(&mut self.0);
        self
    }

    /// Starts the server and waits until it is ready.
    #[track_caller]
    pub fn start(self) -> Server {
        let server = self.spawn();
        server.wait_for_log("Ready at ");
        server
    }

    /// Runs a launch that must fail, and gives its log.
    #[track_caller]
    pub fn fails(self) -> String {
        let server = self.spawn();
        let status = server.wait();
        assert!(!status.success(), "it should have failed:\n{}", server.log());
        server.log()
    }

    /// Runs a launch that must fail with a line that has each of `words`.
    #[track_caller]
    pub fn refused(self, words: &[&str]) {
        let log = self.fails();
        assert!(
            log.lines().any(|line| words.iter().all(|word| line.contains(word))),
            "{words:?} are not in:\n{log}"
        );
        assert!(!log.contains("panicked") && !log.contains("backtrace"), "{log}");
    }

    /// On a real GPU in a `cuda` build, and otherwise in the emulator, which is slow to warm up large steps and
    /// graphs. These are set as variables, so flags override them.
    pub fn on_gpu(self, dtype: &str) -> Self {
        let launch = self.env("DEVICE", GPU_DEVICE).env("DTYPE", dtype).env("MAX_BATCH_TOTAL_TOKENS", "8192");
        launch.env("MAX_BATCH_PREFILL_TOKENS", "45").env("MAX_BATCH_SIZE", "8").env("CUDA_GRAPHS", "1,8")
    }

    /// For a test that reads the output itself. The process ends with the thread that spawns it.
    pub fn into_command(mut self) -> Command {
        // SAFETY: `prctl` is safe between fork and exec, and touches no memory here.
        unsafe {
            self.0.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        self.0
    }

    /// Starts the process and waits for nothing.
    pub fn spawn(self) -> Server {
        let mut command = self.into_command();
        let (output, writer) = io::pipe().unwrap();
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
        // This thread lasts as long as the output does, so a server in a `static` outlives the test that
        // started it, and no test program.
        let log = Arc::new(Mutex::new(String::new()));
        let (sender, spawned) = std::sync::mpsc::channel();
        let lines = Arc::clone(&log);
        let reader = thread::spawn(move || {
            let child = command.spawn().unwrap();
            let pid = child.id();
            sender.send(child).unwrap();
            drop(command);
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                *lines.lock().unwrap() += &format!("{}\n", String::from_utf8_lossy(&line));
            }
            poll(PATIENCE, || (!process::is_alive(pid)).then_some(()));
        });
        let child = spawned.recv().expect("the program did not start");
        Server { pid: child.id(), child: Mutex::new(child), log, reader, client: OnceLock::new() }
    }
}

/// A running `tengen`. It dereferences to a [`Client`] for the address that it listens on.
pub struct Server {
    pid: u32,
    child: Mutex<Child>,
    log: Arc<Mutex<String>>,
    reader: JoinHandle<()>,
    client: OnceLock<Client>,
}

impl Server {
    /// What all of its processes have written so far, to stdout and stderr.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Waits for a line of the log that holds `text`, and gives it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let found = poll(PATIENCE, || {
            let ended = self.reader.is_finished();
            let line = self.log().lines().find(|line| line.contains(text)).map(String::from);
            (line.is_some() || ended).then_some(line)
        });
        found.flatten().unwrap_or_else(|| panic!("{text:?} is not in the log:\n{}", self.log()))
    }

    /// The portable operations would pass most tests of a GPU too.
    #[track_caller]
    pub fn assert_no_fallback(&self) {
        let log = self.log();
        assert!(log.contains("for the CUDA operations") && !log.contains(" will "), "{log}");
    }

    /// The launcher's pid.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The launcher and its children.
    pub fn pids(&self) -> Vec<u32> {
        [vec![self.pid], process::children(self.pid)].concat()
    }

    #[track_caller]
    pub fn router_pid(&self) -> u32 {
        self.child_with(&["router"])
    }

    #[track_caller]
    pub fn shard_pid(&self, rank: usize) -> u32 {
        self.child_with(&["shard", &format!("--rank={rank}")])
    }

    #[track_caller]
    pub fn child_with(&self, wanted: &[&str]) -> u32 {
        let matches =
            |&pid: &u32| wanted.iter().all(|word| process::arguments(pid).iter().any(|arg| arg == word));
        poll(PATIENCE, || process::children(self.pid).into_iter().find(matches))
            .unwrap_or_else(|| panic!("no child has {wanted:?}:\n{}", self.log()))
    }

    /// Resident memory of all its processes together.
    pub fn resident_bytes(&self) -> u64 {
        self.pids().into_iter().map(process::resident_bytes).sum()
    }

    pub fn signal(&self, signal: i32) {
        process::signal(self.pid, signal);
    }

    /// Waits until the launcher has exited and its children have too, so that the log is whole.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        poll(PATIENCE, || self.exit_status().filter(|_| self.reader.is_finished()))
            .unwrap_or_else(|| panic!("it is still running:\n{}", self.log()))
    }

    /// `None` while the launcher runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().unwrap().try_wait().unwrap()
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        self.client.get_or_init(|| {
            let line = self.wait_for_log("Listening on ");
            let url = &line[line.find("http://").unwrap()..];
            Client::new(url.split([' ', '"']).next().unwrap().replace("0.0.0.0", "127.0.0.1"))
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the server's log ---\n{}", self.log());
        }
        // Two different signals, because two of a kind may arrive as one. The second ends the drain.
        if self.exit_status().is_none() {
            self.signal(process::SIGTERM);
            self.signal(process::SIGINT);
        }
        if poll(Duration::from_secs(5), || self.exit_status()).is_none() {
            self.signal(process::SIGKILL);
            poll(PATIENCE, || self.exit_status());
        }
    }
}
