//! Gets a grammar's matcher: from the cache, or by compiling it once a trial has shown that this will end.

use std::cell::RefCell;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use metrics::counter;

use super::cache::Cache;
use super::matcher::Compiler;
use super::trial::{Limits, Stop, Trial, Verdict};
use super::{Grammar, Matcher, Refusal};
use crate::{Error, Result, Unplanned, Vocabulary};

/// Nearly every real grammar stays far below these.
const QUICK: Limits = Limits { cpu_time: Duration::from_millis(50), bytes: 16 << 20 };
const FULL_BYTES: usize = 240 << 20;
/// A trial measures the peak. The limits on a grammar's size keep what stays below this.
const MAX_KEPT_BYTES: usize = 24 << 20;
/// How long the search for the keyword at fault may go on.
const DIAGNOSIS_TIME: Duration = Duration::from_secs(2);

/// How much a grammar may cost.
#[derive(Clone, Copy, Debug)]
pub enum Effort {
    /// A grammar that needs more is not refused, and gets [`Unplanned::NeedsMore`].
    Quick,
    /// This much CPU time.
    Full(Duration),
}

/// The terms on which a call's grammar is compiled.
#[derive(Clone)]
pub struct Attempt {
    pub(crate) effort: Effort,
    pub(crate) salt: [u8; 32],
    pub(crate) cancelled: Arc<AtomicBool>,
}

impl Attempt {
    /// Calls share cached grammars only with those of the same `salt`. Setting `cancelled` ends a trial.
    pub fn new(effort: Effort, salt: [u8; 32], cancelled: Arc<AtomicBool>) -> Self {
        Self { effort, salt, cancelled }
    }

    fn limits(&self) -> Limits {
        match self.effort {
            Effort::Quick => QUICK,
            Effort::Full(cpu_time) => Limits { cpu_time, bytes: FULL_BYTES },
        }
    }
}

pub(crate) struct Builder {
    vocabulary: Arc<Vocabulary>,
    /// The special tokens that grammars take as text.
    markers: Vec<u32>,
    /// Built for the first request with a grammar, so that start-up does not wait for it.
    compiler: OnceLock<Result<Compiler, String>>,
    cache: Cache,
    /// Starts a trial's process. Without it, nothing bounds a compilation.
    pub trials: Option<fn() -> Command>,
}

impl Builder {
    pub fn new(vocabulary: Arc<Vocabulary>, markers: Vec<u32>) -> Self {
        Self { vocabulary, markers, compiler: OnceLock::new(), cache: Cache::default(), trials: None }
    }

    pub fn build(&self, grammar: &Grammar, attempt: &Attempt) -> Result<Result<Matcher, Refusal>, Unplanned> {
        let limits = Limits { bytes: self.trials.map_or(FULL_BYTES, |_| attempt.limits().bytes), ..QUICK };
        let thread = thread::Builder::new().name("grammar".into()).stack_size(limits.stack_bytes());
        let outcome = thread::scope(|scope| {
            thread
                .spawn_scoped(scope, || self.look_up_or_compile(grammar, attempt))
                .map(|thread| thread.join())
        })?;
        outcome.unwrap_or_else(|_| {
            Err(Error::Format("the grammar compiler failed on this request".into()).into())
        })
    }

    fn look_up_or_compile(
        &self,
        grammar: &Grammar,
        attempt: &Attempt,
    ) -> Result<Result<Matcher, Refusal>, Unplanned> {
        let source = grammar.write()?;
        let text = to_line(&source);
        let mut key = blake3::Hasher::new_keyed(&attempt.salt);
        // A refusal names a tool by its place in the request.
        for function in grammar.calls.iter().flat_map(|calls| &calls.functions) {
            key.update(&function.index.to_le_bytes());
        }
        for (_, schema) in grammar.schemas() {
            key.update(&[schema.is_strict.into()]);
        }
        let key = key.update(text.as_bytes()).finalize();
        if let Some(outcome) = self.cache.get(&key) {
            counter!("tengen_grammar_cache_hits_total").increment(1);
            return Ok(outcome);
        }
        let outcome = match self.trials {
            Some(command) => match try_out(command(), grammar, &text, attempt)? {
                Ok(bytes) => self
                    .compile(source, bytes.min(MAX_KEPT_BYTES), |reason, _| grammar.refusal(reason).into()),
                Err(refusal) => Err(refusal),
            },
            None => self.compile(source, 0, |reason, compiler| {
                let deadline = Instant::now() + DIAGNOSIS_TIME;
                let compile = |part| compiler.compile(part).map(drop);
                grammar.diagnose(reason, compile, || Instant::now() < deadline)
            }),
        };
        counter!("tengen_grammar_compiles_total").increment(1);
        self.cache.insert(key, &outcome);
        Ok(outcome)
    }

    fn compile(
        &self,
        source: TopLevelGrammar,
        bytes: usize,
        explain: impl FnOnce(&str, &Compiler) -> Refusal,
    ) -> Result<Matcher, Refusal> {
        let compiler = self.compiler.get_or_init(|| Compiler::new(&self.vocabulary, &self.markers));
        let compiler = compiler.as_ref().map_err(|reason| Error::Format(reason.clone()))?;
        let mut matcher = compiler.compile(source).map_err(|reason| explain(&reason, compiler))?;
        matcher.grammar_bytes = bytes;
        Ok(matcher)
    }
}

/// The memory that the grammar takes, or its refusal. The search for the keyword at fault shares the limits.
fn try_out(
    command: Command,
    grammar: &Grammar,
    text: &str,
    attempt: &Attempt,
) -> Result<Result<usize, Refusal>, Unplanned> {
    let limits = attempt.limits();
    let trial = RefCell::new(Trial::start(command, limits, &attempt.cancelled)?);
    let stop = RefCell::new(None);
    let check = |text: &str| -> Verdict {
        trial
            .borrow_mut()
            .check(text)
            .unwrap_or_else(|cause| Err(describe(stop.borrow_mut().insert(cause), limits)))
    };
    let in_time = || stop.borrow().is_none();
    let outcome = check(text).map_err(|reason| match in_time() {
        true => grammar.diagnose(&reason, |part| check(&to_line(&part)).map(drop), in_time),
        false => grammar.refusal(&reason).into(),
    });
    match (stop.into_inner(), attempt.effort) {
        (Some(Stop::Failed(error)), _) => return Err(error.into()),
        (Some(_), Effort::Quick) => return Err(Unplanned::NeedsMore),
        (Some(stop), Effort::Full(_))
            if outcome.as_ref().is_err_and(|refusal| !refusal.dispensable.is_empty()) =>
        {
            return Ok(Err(grammar.refusal(&describe(&stop, limits)).into()));
        }
        _ => {}
    }
    Ok(outcome)
}

fn describe(stop: &Stop, limits: Limits) -> String {
    let limit = match stop {
        Stop::OutOfMemory => format!("{} MiB", limits.bytes >> 20),
        _ => format!("{} s of CPU time (--grammar-timeout)", limits.cpu_time.as_secs_f64()),
    };
    format!("compiling takes more than {limit}; make it smaller, or use simpler patterns and bounds")
}

fn to_line(source: &TopLevelGrammar) -> String {
    // Strings and JSON values cannot fail to be written to memory.
    serde_json::to_string(source).unwrap_or_default()
}
