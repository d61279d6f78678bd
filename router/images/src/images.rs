//! Takes the pictures of a request through every stage, off the async threads and within the limits.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::FuturesUnordered;
use tengen_model::ModelFolder;
use tengen_proto::ImageChunk;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use crate::fetch::Fetcher;
use crate::memory::{FileKey, Memory};
use crate::processor::{PreparedImage, Processor};
use crate::source::Source;
use crate::{Detail, ImageError, ImageFailure, ImageOptions, SetupError, decode};

/// The memory for the downloads and tiles of all requests. It is raised if one request may need more.
const MEMORY_BYTES: usize = 1 << 30;

/// The most pictures that are decoded at once.
const DECODERS: u32 = 4;

/// One picture, as a client names it.
#[derive(Clone, Debug)]
pub struct ImageRequest {
    /// An http or https URL, a data URL, or bare base64.
    pub source: String,
    /// `Auto` leaves it to `--image-detail`.
    pub detail: Detail,
}

/// The image path of one vision model. Clones share the cache and the limits.
#[derive(Clone)]
pub struct Images(Arc<Shared>);

struct Shared {
    options: ImageOptions,
    processor: Processor,
    fetcher: Fetcher,
    memory: Memory,
    /// One permit for each pixel being decoded.
    pixels: Arc<Semaphore>,
}

impl Images {
    /// Reads the processor files in a model's folder. A text-only model gives `None`.
    pub fn load(model: &Path, options: &ImageOptions) -> Result<Option<Self>, SetupError> {
        let Some(processor) =
            Processor::load(ModelFolder(model), options.max_image_tokens).map_err(SetupError)?
        else {
            return Ok(None);
        };
        let one_request = processor.max_bytes().saturating_mul(options.max_images);
        let memory = MEMORY_BYTES.max(one_request.saturating_add(options.max_image_fetch_size));
        Ok(Some(Self(Arc::new(Shared {
            options: options.clone(),
            processor,
            fetcher: Fetcher::new(options),
            memory: Memory::new(memory),
            pixels: Arc::new(Semaphore::new(options.max_image_pixels as usize)),
        }))))
    }

    /// What a chat template writes for one image.
    pub fn marker(&self) -> &str {
        &self.0.processor.tokens.marker
    }

    /// The token whose positions take its features. For all but Gemma 3, that is the marker.
    pub fn feature_token(&self) -> &str {
        &self.0.processor.tokens.feature
    }

    /// What the model's own template writes before and after each marker.
    pub fn frame(&self) -> [&str; 2] {
        self.0.processor.tokens.frame.each_ref().map(String::as_str)
    }

    /// Prepares all pictures of a request at once, and stops at the first that fails.
    pub async fn prepare(&self, requests: Vec<ImageRequest>) -> Result<Vec<PreparedImage>, ImageFailure> {
        let (got, max) = (requests.len(), self.0.options.max_images);
        if got > max {
            return Err(ImageFailure { index: max, error: ImageError::TooMany { got, max } });
        }
        let (start, one_at_a_time) = (Instant::now(), &Mutex::new(()));
        let work = requests.into_iter().enumerate().map(|(index, request)| async move {
            let image = self.prepare_one(request, start, one_at_a_time).await;
            image.map(|image| (index, image)).map_err(|error| ImageFailure { index, error })
        });
        let mut images: Vec<_> = work.collect::<FuturesUnordered<_>>().try_collect().await?;
        images.sort_by_key(|(index, _)| *index);
        Ok(images.into_iter().map(|(_, image)| image).collect())
    }

    async fn prepare_one(
        &self,
        request: ImageRequest,
        start: Instant,
        one_at_a_time: &Mutex<()>,
    ) -> Result<PreparedImage, ImageError> {
        let Shared { options, fetcher, memory, pixels, .. } = &*self.0;
        let ImageRequest { source, detail } = request;
        let detail = if detail == Detail::Auto { options.image_detail } else { detail };
        let file = match blocking(move || Source::parse(&source)).await? {
            Source::Remote(url) => fetcher.fetch(url, start, memory).await?,
            Source::Inline(bytes) => Bytes::from(bytes),
        };

        let (header, max_pixels) = (file.clone(), options.max_image_pixels);
        let (size, key) = blocking(move || {
            let (width, height) = decode::measure(&header, max_pixels)?;
            Ok((width * height, blake3::Hasher::new().update(&[detail as u8]).update(&header).finalize()))
        })
        .await?;
        if let Some(image) = memory.recall(key) {
            return Ok(image);
        }

        // A request queues one picture at a time, so that many large ones do not hold up other requests.
        let _guard = one_at_a_time.lock().await;
        // The permit moves to the thread, which runs on even if the client hangs up.
        let permit = pixels.clone().acquire_many_owned(size.max(max_pixels / DECODERS)).await;
        let shared = self.0.clone();
        blocking(move || {
            let _permit = permit;
            shared.memory.recall(key).map_or_else(|| shared.resize(&file, detail, key), Ok)
        })
        .await
    }
}

impl Shared {
    fn resize(&self, file: &[u8], detail: Detail, key: FileKey) -> Result<PreparedImage, ImageError> {
        let picture = decode::decode(file, self.options.max_image_pixels)?;
        let (pixels, mut chunk) = self.processor.resize(&picture, detail)?;
        chunk.pixels = self.memory.hold(pixels)?;
        let expansion = self.processor.expansion(&chunk);
        let image = PreparedImage { hash: content_hash(&chunk), chunk, expansion };
        self.memory.remember(key, image.clone());
        Ok(image)
    }
}

fn content_hash(chunk: &ImageChunk) -> [u8; 32] {
    let mut hasher = blake3::Hasher::new();
    let sizes = match chunk.patches {
        Some(grid) => vec![grid.rows, grid.columns],
        None => vec![chunk.tile_size, chunk.grid_rows, chunk.grid_columns, chunk.height, chunk.width],
    };
    for number in sizes {
        hasher.update(&number.to_le_bytes());
    }
    hasher.update(&chunk.pixels).finalize().into()
}

/// Runs `work` on a blocking thread. A decoder that panics fails its picture and nothing else.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ImageError> + Send + 'static,
) -> Result<T, ImageError> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.unwrap_or_else(|_| Err(ImageError::broken("given", "its data is malformed")))
}
