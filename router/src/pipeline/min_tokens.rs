//! Keeps an answer from ending before it is long enough.

use tengen_engine::Constraint;

pub(super) struct MinTokens {
    /// How many more tokens it needs.
    pub left: usize,
    pub end_ids: Vec<u32>,
    pub vocabulary_size: usize,
    pub grammar: Option<Box<dyn Constraint>>,
}

impl Constraint for MinTokens {
    fn mask(&mut self) -> Result<Vec<u8>, String> {
        let allowed = match &mut self.grammar {
            Some(grammar) => grammar.mask()?,
            None => vec![u8::MAX; self.vocabulary_size.div_ceil(8)],
        };
        if self.left == 0 {
            return Ok(allowed);
        }
        let mut going_on = allowed.clone();
        for &id in &self.end_ids {
            going_on.get_mut(id as usize / 8).into_iter().for_each(|byte| *byte &= !(1 << (id % 8)));
        }
        // A grammar that is complete allows nothing but the end.
        Ok(if going_on.iter().any(|byte| *byte != 0) { going_on } else { allowed })
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.left = self.left.saturating_sub(1);
        self.grammar.as_mut().map_or(Ok(()), |grammar| grammar.accept(token))
    }
}
