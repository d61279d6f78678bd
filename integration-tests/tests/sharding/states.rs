//! A real shard's recurrent states, driven with no router.

use tengen_integration_tests::{Group, fixture};
use tengen_proto::{BlockCopy, Forward, Row, StateTrim, WarmupRequest, step_request::Work};
use tonic::Code;

use crate::protocol::{Rank, forward, prompt_row};

const TOKENS: [u32; 12] = [11, 42, 7, 99, 23, 5, 180, 61, 42, 3, 77, 8];

fn row(state: u32, start: usize, end: usize, tentative: u32) -> Row {
    Row { token_ids: TOKENS[start..end].into(), start: start as u32, state, tentative, ..prompt_row() }
}

#[tokio::test]
async fn a_state_resumes_within_its_tentative_tokens_and_nowhere_else() {
    for model in ["tiny-qwen3-5", "tiny-granite-hybrid", "tiny-lfm2"] {
        let group = Group::new(fixture(model), 1);
        let _shard = group.spawn_shards();
        let mut rank = Rank::of(&group, 0).await;
        rank.info().await;
        let unaware = WarmupRequest { blocks: 8, slots: 2, max_step_tokens: 64, ..Default::default() };
        rank.0.warmup(unaware.clone()).await.expect_err("a router that knows no states is refused");
        let request = WarmupRequest { cache_groups: true, snapshots: Some(1), ..unaware };
        let room = rank.0.warmup(request).await.unwrap().into_inner();
        assert_eq!((room.states, room.snapshots), (2, 1));

        // State 0 can resume from 4 to 12, and its copies too.
        let mut steps = rank.steps().await.unwrap();
        steps.send(forward([row(0, 0, 12, 8)]));
        let expected = steps.token().await;
        let from_copy = |start, state_trims| {
            let (state_copies, rows) = (vec![BlockCopy { source: 0, target: 1 }], vec![row(1, start, 12, 0)]);
            Work::Forward(Forward { state_copies, state_trims, rows, ..Default::default() })
        };
        let trim = vec![StateTrim { state: 0, position: 6 }];
        for (start, trims) in [(4, Vec::new()), (11, Vec::new()), (9, trim), (6, Vec::new())] {
            steps.send(from_copy(start, trims));
            assert_eq!(steps.token().await, expected, "{model} from {start}");
        }

        let twice = [row(0, 6, 12, 0), Row { slot: 1, blocks: vec![4], ..row(0, 0, 12, 0) }];
        for (name, work) in [
            ("a start before the tentative tokens", forward([row(0, 3, 12, 0)])),
            ("a start past the trim", forward([row(0, 7, 12, 0)])),
            ("a start past the trim, in a copy", from_copy(7, Vec::new())),
            ("a state that has had no row", forward([row(2, 6, 12, 0)])),
            ("a state past the last", forward([row(3, 0, 12, 0)])),
            ("a state twice", forward(twice)),
            ("more tentative tokens than tokens", forward([row(0, 6, 12, 7)])),
        ] {
            steps.send(work);
            let refusal = steps.answer().await.expect_err(name);
            assert_eq!(refusal.code(), Code::InvalidArgument, "{name}: {refusal}");

            steps = rank.steps().await.unwrap();
            steps.send(from_copy(6, Vec::new()));
            assert_eq!(steps.token().await, expected, "{name} changed the state");
        }
    }
}
