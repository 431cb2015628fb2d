//! The tokens that a tokenizer puts around a text.

use serde_json::json;
use tokenizers::{Encoding, PostProcessorWrapper, Token, Tokenizer};

use super::part;

#[derive(Debug)]
pub(super) struct Ends {
    pub(super) before: Vec<u32>,
    pub(super) after: Vec<u32>,
}

impl Ends {
    /// Finds them around an id that no token has.
    pub(super) fn of(tokenizer: &Tokenizer) -> tokenizers::Result<Self> {
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, "x".into(), (0, 1))], 0);
        let whole = tokenizer.post_process(text, None, true)?;
        let mut sides = whole.get_ids().split(|&id| id == u32::MAX).map(Vec::from);
        Ok(Self {
            before: sides.next().unwrap_or_default(),
            after: sides.next_back().unwrap_or_default(),
        })
    }

    /// Makes these the tokenizer's ends.
    pub(super) fn apply(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let side = |name| json!({"SpecialToken": {"id": name, "type_id": 0}});
        let template =
            [side("before"), json!({"Sequence": {"id": "A", "type_id": 0}}), side("after")];
        let tokens =
            |name, ids: &[u32]| json!({"id": name, "ids": ids, "tokens": vec![name; ids.len()]});
        tokenizer.with_post_processor(part::<PostProcessorWrapper>(json!({
            "type": "TemplateProcessing",
            "single": template,
            "pair": template,
            "special_tokens": {"before": tokens("before", &self.before), "after": tokens("after", &self.after)},
        }))?);
        Ok(())
    }
}
