//! The flags that govern images.

use clap::{Args, ValueEnum, value_parser};

use crate::AllowedHost;

/// How closely the model looks at a picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Detail {
    /// What the model's processor files say
    #[default]
    Auto,
    /// Few tokens: one tile, or a small picture
    Low,
    /// The most that the model was made for
    High,
}

/// Defaults and limits for pictures.
#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Images")]
pub struct ImageOptions {
    /// The detail of images that ask for none, or for "auto"
    #[arg(long, env, value_enum, default_value_t, ignore_case = true, value_name = "DETAIL")]
    pub image_detail: Detail,

    /// The most tokens of one image, which is shrunk to fit [default: 2048 for Qwen, and otherwise the model's own]
    #[arg(long, env, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub max_image_tokens: Option<u32>,

    /// Names, addresses or CIDR ranges that images may be fetched from although they are private
    #[arg(long, env, value_delimiter = ',', value_name = "HOST,...")]
    pub allow_image_hosts: Vec<AllowedHost>,

    /// The most images in one request
    #[arg(long, env, default_value_t = 32, value_name = "N")]
    pub max_images: usize,

    /// The most pixels in one image
    #[arg(long, env, default_value_t = 70_000_000, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    pub max_image_pixels: u32,

    /// The largest image that is downloaded
    #[arg(long, env, default_value_t = 48_000_000, value_name = "BYTES")]
    pub max_image_fetch_size: usize,

    /// The deadline for downloading all images of a request
    #[arg(long, env, default_value_t = 10, value_parser = value_parser!(u32).range(1..), value_name = "SECONDS")]
    pub image_fetch_timeout: u32,
}
