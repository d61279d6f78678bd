//! One name for each linear layer, whatever an adapter, a checkpoint or a GGUF calls it.

/// Parts of a name that differ between versions of transformers, and tell no two layers apart.
const DROPPED: [&str; 14] = [
    "base_model",
    "base_layer",
    "model",
    "language_model",
    "text_model",
    "vision_model",
    "vision_tower",
    "mlp",
    "feed_forward",
    "shared_mlp",
    "shared_expert",
    "shared_experts",
    "block_sparse_moe",
    "weight",
];
const RENAMED: [(&str, &str); 7] = [
    ("w1", "gate_proj"),
    ("w3", "up_proj"),
    ("w2", "down_proj"),
    ("input_linear", FUSED),
    ("output_linear", "down_proj"),
    ("out_proj", "o_proj"),
    ("router", "gate"),
];
/// An MLP's first two layers, as one and apart.
pub const FUSED: &str = "gate_up_proj";
pub const HALVES: [&str; 2] = ["gate_proj", "up_proj"];

pub fn canonical(name: &str) -> String {
    let name = name.replace(".router.layer", ".router").replace(".router.proj", ".router");
    let kept = name.split('.').filter(|part| !DROPPED.contains(part));
    let renamed =
        kept.map(|part| RENAMED.iter().find(|(other, _)| *other == part).map_or(part, |(_, usual)| usual));
    Vec::from_iter(renamed).join(".")
}

/// Whether a layer is in a part for pictures or sound, which a model may be served without.
pub fn is_outside_decoder(name: &str) -> bool {
    ["vision", "visual", "audio", "projector", "connector"].iter().any(|word| name.contains(word))
}
