//! A text cut into small pieces must give the tokens of the whole.

use std::cell::Cell;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tengen_jinja::Origin;

use super::*;

/// Byte-level BPE, and SentencePiece in its old and new forms.
const MODELS: [&str; 4] = ["tiny-llama", "tiny-mistral", "tiny-llava-llama", "tiny-smolvlm"];
const WORDS: [&str; 16] = [
    " ",
    "\n",
    "\r\n",
    "a",
    "the",
    " the",
    "7",
    "é",
    "e\u{301}",
    "語",
    "🙂",
    "'s",
    "!",
    "<s>",
    "<|im_end|>",
    "\t",
];

fn encoder(model: &str) -> (Encoder, Controls) {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration-tests/fixtures");
    let encoder =
        Encoder::new(Tokenizer::from_file(fixtures.join(model).join("tokenizer.json")).unwrap()).unwrap();
    let controls = Controls::new(&encoder, "", None);
    (encoder, controls)
}

fn runs() -> impl Strategy<Value = Vec<(&'static str, usize, bool)>> {
    let length = prop_oneof![40 => 1..3_usize, 4 => 1..40_usize, 1 => 1..1500_usize];
    prop::collection::vec((prop::sample::select(&WORDS[..]), length, any::<bool>()), 100..600)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(48) })]

    #[test]
    fn pieces_join_into_the_tokens_of_the_whole(runs in runs(), piece_bytes in 200..3000_usize) {
        let mut text = Text::default();
        for (word, length, from_client) in runs {
            let origin = if from_client { Origin::Client(0) } else { Origin::Template };
            text.push_from(&word.repeat(length), origin);
        }
        for (encoder, controls) in MODELS.map(encoder) {
            let tokenize = |piece| encoder.tokenize(&text, piece, &controls);
            let joined = pieces::tokenize(&text, usize::MAX, piece_bytes, tokenize).unwrap();
            prop_assert!(joined == tokenize(0..text.len()).unwrap());
        }
    }
}

#[test]
fn a_text_is_read_once_and_no_further_than_its_limit() {
    for (encoder, controls) in MODELS.map(encoder) {
        for (word, bytes, limit, most_read) in [
            ("the end. ", 100_000, usize::MAX, 125_000),
            ("the end. ", 1_000_000, 1000, 9000),
            (" ", 2 << 20, 1 << 16, 4096),
        ] {
            let (mut text, read) = (Text::default(), Cell::new(0));
            text.push_template(&word.repeat(bytes / word.len()));
            let outcome = pieces::tokenize(&text, limit, 4096, |piece| {
                read.set(read.get() + piece.len());
                encoder.tokenize(&text, piece, &controls)
            });
            assert_eq!(outcome.is_ok(), limit == usize::MAX);
            assert!(read.get() <= most_read, "{} of {bytes} bytes", read.get());
        }
    }
}
