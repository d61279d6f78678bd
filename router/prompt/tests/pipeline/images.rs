//! Which positions take which image's features.

use tengen_prompt::{Limit, Prompt, PromptOptions, Prompter};

use crate::{UNLIMITED, assert_refused, chat, folder, prompter, render};

const EXPANSIONS: [&str; 3] = ["<image>", "<image>\n<image>", "<image><image><image>"];

fn chunks_in(order: &str, condition: &str) -> Prompter {
    let template = format!(
        "{{% for m in messages %}}{{% for c in m.content{order} if {condition} %}}\
         {{{{ c.text or '<image>' }}}}{{% endfor %}};{{% endfor %}}"
    );
    prompter(&template, PromptOptions::default())
}

/// Each slot's image, and the lengths of its runs of positions.
fn slots(prompter: &Prompter, prompt: &Prompt) -> Vec<(usize, Vec<usize>)> {
    let marker = prompter.tokenizer().token_to_id("<image>");
    let marked = (0..prompt.tokens.len()).filter(|&position| Some(prompt.tokens[position]) == marker);
    assert!(marked.eq(prompt.images.iter().flat_map(|slot| slot.positions.iter().cloned().flatten())));
    prompt
        .images
        .iter()
        .map(|slot| (slot.image, slot.positions.iter().map(|run| run.len()).collect()))
        .collect()
}

#[test]
fn slots_follow_the_order_in_which_the_template_places_images() {
    let conversation = chat("u:a@<image>@ r:b u:@");
    let (forward, backward) = (chunks_in("", "true"), chunks_in("[::-1]", "true"));
    let prompt = forward.chat(&conversation, &EXPANSIONS, UNLIMITED).unwrap();
    assert_eq!(prompt.text, "a<image><image><image>\n<image>;b;<image><image><image>;");
    assert_eq!(slots(&forward, &prompt), [(0, vec![1]), (1, vec![1, 1]), (2, vec![3])]);
    let prompt = backward.chat(&conversation, &EXPANSIONS, UNLIMITED).unwrap();
    assert_eq!(slots(&backward, &prompt), [(1, vec![1, 1]), (0, vec![1]), (2, vec![3])]);
}

#[test]
fn truncation_takes_images_whole() {
    let prompter = chunks_in("", "true");
    let prompt =
        prompter.chat(&chat("u:@@ r:b u:@"), &EXPANSIONS, Limit { tokens: 7, truncate: true }).unwrap();
    assert_eq!((prompt.dropped, slots(&prompter, &prompt)), (2, vec![(2, vec![3])]));

    let content = prompter.renderer().raw_content("![](data:,)![](data:,)![](data:,)".into(), "inputs");
    let prompt = prompter.raw(&content, &EXPANSIONS, true, Limit { tokens: 6, truncate: true }).unwrap();
    assert_eq!((prompt.tokens.len(), slots(&prompter, &prompt)), (4, vec![(2, vec![3])]));
}

#[test]
fn an_image_that_cannot_be_shown_is_refused() {
    let only_from_users = chunks_in("", "c.text or m.role == 'user'");
    assert_eq!(render(&only_from_users, chat("u:a t:x@ t:y u:b")).unwrap(), "a;x;y;<image>\n\nb;");
    assert_refused(
        render(&only_from_users, chat("u:@ r:x@ u:b")),
        "messages[1].content[1]: the chat template cannot",
    );
    let folder = folder("tiny-llama", &[]);
    let text_only = Prompter::load(folder.path(), &PromptOptions::default(), None).unwrap();
    assert_refused(
        render(&text_only, chat("u:a@")),
        "messages[0].content[1]: this model does not support images",
    );
    assert_eq!(render(&text_only, chat("u:![](http://a/b)")).unwrap(), "Q: ![](http://a/b)\nA:");
}
