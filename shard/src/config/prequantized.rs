//! Reads what config.json says of a checkpoint that is already quantized, or refuses it.

use anyhow::{Result, bail, ensure};
use serde_json::Value;

pub const METHODS: &str = "AWQ, GPTQ, compressed-tensors, FP8 or MXFP4";

const COMPRESSED_FORMATS: [&str; 7] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
    "dense",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prequantized {
    /// Such as `awq` or `Q4_K_M`.
    pub name: String,
    /// The fewest that a layer's weights take, or a GGUF's average.
    pub bits: f64,
    /// Whether that goes for the embeddings and the head too.
    pub covers_vocabulary: bool,
    /// The bits of codes, and the sides of groups and blocks, that the config names.
    pub widths: Vec<usize>,
    pub group_sizes: Vec<usize>,
    /// Whether GPTQ's zero points are stored as they are.
    pub exact_zeros: bool,
}

/// Every whole number above 0 under a key of one of these names, however deep.
fn numbers(value: &Value, names: &[&str], is_named: bool) -> Vec<usize> {
    match value {
        Value::Object(fields) => {
            let of_weights = fields
                .iter()
                .filter(|(name, _)| !name.ends_with("_activations") && *name != "kv_cache_scheme");
            of_weights
                .flat_map(|(name, value)| numbers(value, names, names.contains(&name.as_str())))
                .collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| numbers(item, names, is_named)).collect(),
        // Older configs write a block as "128x128".
        Value::String(sides) if is_named => {
            sides.split('x').filter_map(|side| side.parse().ok()).filter(|side| *side > 0).collect()
        }
        _ => Vec::from_iter(
            value.as_u64().filter(|number| is_named && *number > 0).map(|number| number as usize),
        ),
    }
}

impl Prequantized {
    pub fn read(json: &Value) -> Result<Option<Self>> {
        let fields = ["quantization_config", "compression_config", "quantization"];
        let mut places =
            [json, &json["text_config"]].into_iter().flat_map(|config| fields.map(|field| &config[field]));
        let Some(settings) = places.find(|settings| !settings.is_null()) else { return Ok(None) };
        let word = |key: &str| settings[key].as_str().map(str::to_ascii_lowercase);
        // Older versions of AutoGPTQ do not name themselves.
        let method =
            word("quant_method").or(settings.get("desc_act").map(|_| "gptq".into())).unwrap_or_default();
        let widths = numbers(settings, &["bits", "num_bits", "w_bit"], false);
        let mut own = Self {
            name: method.clone(),
            bits: widths.iter().min().map_or(4.0, |bits| (*bits as f64).max(4.0)),
            group_sizes: numbers(
                settings,
                &["group_size", "q_group_size", "weight_block_size", "block_structure"],
                false,
            ),
            widths,
            ..Self::default()
        };
        match method.as_str() {
            "gguf" => {
                let (name, bits) =
                    (settings["name"].as_str().unwrap_or("gguf"), settings["bits"].as_f64().unwrap_or(4.0));
                own = Self { name: name.into(), bits, covers_vocabulary: true, ..Self::default() };
            }
            "awq" => {
                let version = word("version").or(word("format")).unwrap_or("gemm".into());
                ensure!(version == "gemm", "AWQ's packing {version:?} is not supported, only \"gemm\"");
            }
            "gptq" => {
                let format = word("checkpoint_format").or(word("format")).unwrap_or("gptq".into());
                let format = if settings["is_marlin_format"] == true { "marlin" } else { &format };
                ensure!(["gptq", "gptq_v2"].contains(&format), "GPTQ's packing {format:?} is not supported");
                own.exact_zeros = format == "gptq_v2";
            }
            "compressed-tensors" => check_compressed(settings)?,
            "fp8" | "fbgemm_fp8" => (own.name, own.bits) = ("fp8".into(), 8.0),
            "modelopt" if word("quant_algo").as_deref() == Some("fp8") => {
                (own.name, own.bits) = ("fp8".into(), 8.0)
            }
            "mxfp4" => {}
            "" => bail!(
                "the checkpoint is quantized by a method that it does not name, as MLX's are; serve the original"
            ),
            _ => {
                bail!("the checkpoint is quantized with {method:?}; serve the original, or one in {METHODS}")
            }
        }
        Ok(Some(own))
    }
}

fn check_compressed(settings: &Value) -> Result<()> {
    let groups = settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    for format in groups.chain([settings]).filter_map(|scheme| scheme["format"].as_str()) {
        ensure!(
            COMPRESSED_FORMATS.contains(&format),
            "compressed-tensors' format {format:?} is not supported"
        );
    }
    let sparsity = settings["sparsity_config"]["format"].as_str().unwrap_or("dense");
    ensure!(sparsity == "dense", "compressed-tensors' sparse format {sparsity:?} is not supported");
    // Those that are folded into the weights cost nothing. The others rotate activations as the model runs.
    let transforms = settings["transform_config"]["config_groups"]
        .as_object()
        .into_iter()
        .flat_map(|groups| groups.values());
    let mut places =
        transforms.filter_map(|group| group["apply"].as_array()).flatten().map(|one| &one["location"]);
    if let Some(place) =
        places.find(|place| !place.as_str().is_some_and(|place| place.starts_with("weight_")))
    {
        bail!("compressed-tensors' transforms at {place} are not implemented");
    }
    Ok(())
}
