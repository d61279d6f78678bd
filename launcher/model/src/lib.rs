//! The one owner of a model's files: which there are, which are needed, and what they hold. It does not
//! download them, and leaves the meaning of a config or a template to its callers.

mod folder;
mod needed;
mod processor;
mod templates;
mod weights;

pub use folder::{CONFIG, FileError, ModelFolder, parse_json};
pub use needed::{ConfigCheck, small_files};
pub use processor::ProcessorFiles;
pub use templates::{ChatTemplates, TemplateSource};
pub use weights::{WEIGHTS, is_weights_file, stays_inside};
