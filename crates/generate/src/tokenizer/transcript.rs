//! Encoding a conversation turn after turn, in time that depends only on what has changed.
//!
//! A tokenizer first cuts its text at the special tokens, and then treats each piece alone. So up
//! to a special token, a text that starts as the last one did has the same tokens.

use super::Tokenizer;
use super::escape::Escaper;
use crate::{Chat, ChatPrompt, Error, Reasoning, TextFiles};

/// The last text that a chat template wrote, with its tokens.
#[derive(Debug, Default)]
pub(crate) struct Transcript {
    text: String,
    tokens: Vec<u32>,
    cuts: Vec<Cut>,
}

/// Where a special token starts.
#[derive(Debug, Clone, Copy, Default)]
struct Cut {
    byte: usize,
    token: usize,
}

impl Transcript {
    /// Writes the conversation out, and encodes what differs from the last time.
    pub(crate) fn update(
        &mut self,
        files: &TextFiles,
        chat: &Chat,
        context: usize,
    ) -> Result<ChatPrompt, Error> {
        let (tokenizer, template) = (files.tokenizer()?, files.template()?);
        let escaper = Escaper::new(tokenizer)?;
        let text = template.render_with(chat, |value| escaper.escape(value))?;
        let reasons =
            template.knows_reasoning() || tokenizer.inner.token_to_id("</think>").is_some();
        let reasoning = Reasoning::after(&text, reasons);
        self.encode(text, tokenizer, context)?;
        let call_format = template.call_format(chat);
        Ok(ChatPrompt { tokens: self.tokens.clone(), reasoning, call_format })
    }

    fn encode(&mut self, text: String, tokenizer: &Tokenizer, context: usize) -> Result<(), Error> {
        let added = tokenizer.inner.get_added_vocabulary().get_added_tokens_decoder();
        let same = self.text.bytes().zip(text.bytes()).take_while(|(old, new)| old == new).count();
        // Nearer to the change, a longer added token might now match.
        let longest = added.values().map(|token| token.content.len()).max().unwrap_or(0);
        let kept = self.cuts.partition_point(|cut| cut.byte + longest <= same).saturating_sub(1);
        let from = self.cuts.get(kept).copied().filter(|_| kept > 0).unwrap_or_default();

        tokenizer.check_size(&text, from.byte, context)?;
        let rest = &text[from.byte..];
        let encoding = tokenizer.encode_escaped(rest)?;
        self.tokens.truncate(from.token);
        self.cuts.truncate(kept);
        for (&id, &(start, end)) in encoding.get_ids().iter().zip(encoding.get_offsets()) {
            // With any of these flags, what a token matches depends on its neighbours.
            let stands_alone = added.get(&id).is_some_and(|token| {
                !(token.normalized || token.single_word || token.lstrip || token.rstrip)
                    && rest.get(start..end) == Some(&token.content)
            });
            if stands_alone {
                self.cuts.push(Cut { byte: from.byte + start, token: self.tokens.len() });
            }
            self.tokens.push(id);
        }
        self.text = text;
        Ok(())
    }
}
