//! A server that takes only the steps that a test allows, so that a test can count them on any machine.
//!
//! It stands between the router and its shard, and holds back the shard's answers.

use std::{
    io::{self, Read, Write},
    ops::Deref,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use tengen_integration_tests::{Client, Group, PATIENCE, Server, wait_for};

pub struct Stepper {
    gate: Arc<Gate>,
    router: Server,
    _shard: Server,
    _sockets: [Group; 2],
}

struct Gate {
    /// How many steps may end.
    limit: AtomicUsize,
    router: OnceLock<Client>,
}

impl Gate {
    fn steps(&self) -> usize {
        let page = self.router.wait().get("/metrics").text;
        let counts = page.lines().filter(|line| line.starts_with("tgi_batch_inference_success{"));
        counts.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }

    /// One read holds at most one answer, since the next step is not sent until this one has ended.
    fn pass_answers(&self, mut shard: UnixStream, mut router: UnixStream) -> io::Result<()> {
        let (mut bytes, mut most_steps) = (vec![0; 1 << 20], 0);
        while let length @ 1.. = shard.read(&mut bytes)? {
            let is_shut = |steps| steps >= self.limit.load(Ordering::SeqCst);
            if is_shut(most_steps) {
                most_steps = self.steps();
            }
            while is_shut(most_steps) {
                thread::sleep(Duration::from_millis(1));
            }
            most_steps += 1;
            router.write_all(&bytes[..length])?;
        }
        Ok(())
    }
}

impl Stepper {
    /// It runs freely until `hold`.
    pub fn start(model: &Path, router_flags: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let [back, front] = [(); 2].map(|()| Group::new(model.into(), 1));
        let shard = back.shard(0).spawn();
        let gate = Arc::new(Gate { limit: usize::MAX.into(), router: OnceLock::new() });
        let (listener, socket, shared) =
            (UnixListener::bind(front.socket(0)).unwrap(), back.socket(0), gate.clone());
        thread::spawn(move || {
            for router in listener.incoming().map(Result::unwrap) {
                let shard = wait_for("the shard", PATIENCE, || UnixStream::connect(&socket).ok());
                let (mut from, mut to, gate) =
                    (router.try_clone().unwrap(), shard.try_clone().unwrap(), shared.clone());
                thread::spawn(move || io::copy(&mut from, &mut to));
                thread::spawn(move || gate.pass_answers(shard, router));
            }
        });
        let flags = router_flags.into_iter().map(|flag| flag.as_ref().to_owned());
        let router = front.router().args(["--speculate=0", "--step-timeout=1000"]).args(flags).spawn();
        wait_for("the router", PATIENCE, || (router.get("/health").status == 200).then_some(()));
        gate.router.get_or_init(|| Client::clone(&router));
        Self { gate, router, _shard: shard, _sockets: [back, front] }
    }

    pub fn steps(&self) -> usize {
        self.gate.steps()
    }

    /// The server must be idle. Its next step begins, and does not end.
    pub fn hold(&self) {
        self.gate.limit.store(self.steps(), Ordering::SeqCst);
    }

    /// Lets `steps` more end, and waits until they have or until `done`.
    pub fn run(&self, steps: usize, done: impl Fn() -> bool) {
        let limit = self.gate.limit.fetch_add(steps, Ordering::SeqCst) + steps;
        wait_for("the steps", 10 * PATIENCE, || (self.steps() >= limit || done()).then_some(()));
    }

    pub fn release(&self) {
        self.gate.limit.store(usize::MAX, Ordering::SeqCst);
    }

    /// Without this, a failed test would wait for the requests that it has left open.
    pub fn released_on_drop(&self) -> Release<'_> {
        Release(self)
    }
}

impl Deref for Stepper {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.router
    }
}

pub struct Release<'a>(&'a Stepper);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.release();
    }
}
