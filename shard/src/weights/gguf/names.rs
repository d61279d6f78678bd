//! What transformers calls the tensors that a GGUF holds as they were.

/// GGUF's names and ours, less `.weight` or `.bias`.
const MODEL: [(&str, &str); 7] = [
    ("token_embd", "model.embed_tokens"),
    ("output", "lm_head"),
    ("output_norm", "model.norm"),
    ("token_embd_norm", "model.norm"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

/// The first that fits wins. One that is a whole name keeps no ending.
const LAYER: &[(&str, &str)] = &[
    ("attn_sinks.weight", "self_attn.sinks"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("ssm_dt.bias", "SCAN.dt_bias"),
    ("ssm_a", "SCAN.A_log"),
    ("ssm_d", "SCAN.D"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.k_b_proj"),
    ("attn_v_b", "self_attn.v_b_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ssm_in", "SCAN.in_proj"),
    ("ssm_conv1d", "SCAN.conv1d"),
    ("ssm_norm", "SCAN.norm"),
    ("ssm_out", "SCAN.out_proj"),
    ("ssm_alpha", "SCAN.in_proj_a"),
    ("ssm_beta", "SCAN.in_proj_b"),
    ("ssm_ba", "SCAN.in_proj_ba"),
    ("attn_gate", "SCAN.in_proj_z"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];

const TOWER: [(&str, &str); 9] = [
    ("v.class_embd", "model.vision_model.embeddings.class_embedding"),
    ("v.patch_embd", "model.vision_model.embeddings.patch_embedding"),
    ("v.position_embd", "model.vision_model.embeddings.position_embedding"),
    ("v.pre_ln", "model.vision_model.pre_layrnorm"),
    ("v.post_ln", "model.vision_model.post_layernorm"),
    ("mm.model.fc", "model.connector.modality_projection.proj"),
    ("mm.0", "model.multi_modal_projector.linear_1"),
    ("mm.2", "model.multi_modal_projector.linear_2"),
    ("model.image_newline", "model.image_newline"),
];

const TOWER_LAYER: [(&str, &str); 6] = [
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_out", "self_attn.out_proj"),
    ("ln1", "layer_norm1"),
    ("ln2", "layer_norm2"),
];

/// Ollama's names for a layer's tensors, and llama.cpp's.
const ALIASES: [(&str, &str); 5] = [
    ("ssm_dt", "ssm_dt.bias"),
    ("attn_sinks", "attn_sinks.weight"),
    ("attn_out.weight", "attn_output.weight"),
    ("attn_out.bias", "attn_output.bias"),
    ("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale"),
];

pub fn usual(name: &str) -> &str {
    ALIASES.iter().find(|(other, _)| *other == name).map_or(name, |(_, usual)| usual)
}

/// A name that is in no list stays as it is.
fn renamed(lists: &[&[(&str, &str)]], name: &str) -> String {
    let rename = |(theirs, ours): &(&str, &str)| {
        let ending = name.strip_prefix(theirs).filter(|ending| ["", ".weight", ".bias"].contains(ending))?;
        Some(format!("{ours}{ending}"))
    };
    lists.iter().copied().flatten().find_map(rename).unwrap_or_else(|| name.into())
}

/// A layer's number, and the tensor's name within it.
pub fn in_layer<'a>(prefix: &str, name: &'a str) -> Option<(usize, &'a str)> {
    let (layer, rest) = name.strip_prefix(prefix)?.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

pub fn of_model(name: &str) -> String {
    renamed(&[&MODEL], name)
}

/// `own` are the names that this layer has in its own way. `scan` is what it calls its recurrent mixer.
pub fn of_layer(name: &str, own: &[(&str, &str)], scan: &str) -> String {
    renamed(&[own, LAYER], name).replace("SCAN", scan)
}

pub fn of_tower(name: &str, [first, second]: [&str; 2]) -> String {
    let Some((layer, name)) = in_layer("v.blk.", name) else { return renamed(&[&TOWER], name) };
    let name = renamed(&[&TOWER_LAYER, &[(first, "mlp.fc1"), (second, "mlp.fc2")]], name);
    format!("model.vision_model.encoder.layers.{layer}.{name}")
}
