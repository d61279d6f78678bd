"""Records what Pillow decodes from many kinds of file, and what transformers tiles from many sizes.

Usage: python scripts/make_pictures.py

Needs transformers, pillow, tifffile, imagecodecs and opencv-python-headless.
"""

import base64
import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageOps, PngImagePlugin
from transformers import (
    Gemma3ImageProcessorPil,
    Gemma4ImageProcessorPil,
    Idefics3ImageProcessorPil,
    LlavaNextImageProcessorPil,
    LlavaNextProcessor,
    Qwen2VLImageProcessorPil,
)
from transformers.image_transforms import convert_to_rgb

Json = dict[str, Any]

PICTURES = Path(__file__).resolve().parent.parent / "integration-tests" / "fixtures" / "pictures"
ORIENTATION = 0x0112
FILL_ORDER = 0x010A


def noise(width: int, height: int) -> NDArray[np.uint8]:
    """The tests compute the same picture, so that large ones need not be stored."""
    index = np.arange(width * height * 3, dtype=np.uint32) * np.uint32(2654435761)
    mixed = (index ^ (index >> 15)) * np.uint32(2246822519)
    return (mixed >> 24).astype(np.uint8).reshape(height, width, 3)


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def tiff(samples: NDArray[Any], **options: Any) -> bytes:
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def exif(orientation: int) -> Image.Exif:
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags


def exif_last(png: bytes) -> bytes:
    """Moves a PNG's EXIF chunk behind its pixels."""
    start, end = png.index(b"eXIf") - 4, png.index(b"IDAT") - 4
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def png_text(keyword: str, text: str, chunk: str) -> PngImagePlugin.PngInfo:
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if chunk == "iTXt" else info.add_text)(keyword, text, zip=chunk != "tEXt")
    return info


def files() -> Iterator[tuple[str, bytes]]:
    rgb = Image.fromarray(noise(3, 2)).resize((19, 11), Image.Resampling.BICUBIC)
    rgba = rgb.copy()
    rgba.putalpha(Image.fromarray(noise(19, 11)[..., 0]))
    cmyk = Image.merge("CMYK", [*rgb.split(), rgb.convert("L").point(lambda value: value // 2)])
    palette, frames = rgb.quantize(13), {"save_all": True, "append_images": [rgb.rotate(180)]}
    deep = np.array(rgba).astype(np.uint16) * 256 + 200
    images = {"RGB": rgb, "RGBA": rgba, "LA": rgba.convert("LA"), "CMYK": cmyk, "P": palette}
    images |= {mode: rgb.convert(mode) for mode in ("L", "1", "F")}
    for kind, modes in {
        "PNG": "RGB RGBA L LA P 1",
        "JPEG": "RGB L CMYK",
        "GIF": "P L",
        "BMP": "RGB RGBA L P 1",
        "WEBP": "RGB RGBA",
        "TIFF": "RGB RGBA L LA P 1 CMYK F",
    }.items():
        for mode in modes.split():
            yield f"{kind} {mode}", saved(images[mode], kind)
    for kind in ("PNG", "GIF"):
        yield f"{kind} with a transparent index", saved(palette, kind, transparency=3)
    for kind in ("PNG", "GIF", "TIFF"):
        yield f"{kind} with two frames", saved(rgb, kind, **frames)
    yield "PNG with a transparent colour", saved(rgb, "PNG", transparency=rgb.getpixel((4, 4)))
    yield "PNG RGB 16-bit", cv2.imencode(".png", deep[..., 2::-1])[1].tobytes()
    yield "PNG RGBA 16-bit", cv2.imencode(".png", deep[..., [2, 1, 0, 3]])[1].tobytes()
    yield "PNG grey 16-bit", saved(Image.fromarray(deep[..., 0]), "PNG")
    yield "JPEG progressive", saved(rgb, "JPEG", progressive=True)
    yield "JPEG progressive CMYK", saved(cmyk, "JPEG", progressive=True)
    yield "JPEG 4:4:4", saved(rgb, "JPEG", subsampling=0)
    yield "JPEG 4:2:2 with restarts", saved(rgb, "JPEG", subsampling=1, restart_marker_blocks=1)
    yield "JPEG stored as RGB", saved(rgb, "JPEG", keep_rgb=True)
    yield "JPEG with a second picture", saved(rgb, "MPO", **frames)
    yield "JPEG with a trailer", saved(rgb, "JPEG") + b"a motion photo's video"
    yield "JPEG turned by XMP", saved(rgb, "JPEG", xmp=b'<x tiff:Orientation="6"/>')
    yield "WEBP lossless", saved(rgba, "WEBP", lossless=True)
    yield "WEBP with two frames", saved(rgb, "WEBP", lossless=True, **frames)
    for compression in ("tiff_lzw", "tiff_adobe_deflate", "packbits", "jpeg"):
        yield f"TIFF {compression}", saved(rgb, "TIFF", compression=compression)
    yield "TIFF jpeg YCbCr", saved(rgb.convert("YCbCr"), "TIFF", compression="jpeg")
    yield "TIFF fax", saved(images["1"], "TIFF", compression="group4")
    yield "TIFF big with a palette", saved(palette, "TIFF", big_tiff=True)
    yield "TIFF grey 16-bit", tiff(deep[..., 0])
    yield "TIFF RGB 16-bit big-endian", tiff(deep[..., :3], byteorder=">")
    yield "TIFF planar", tiff(np.array(rgb).transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    yield "TIFF tiled", tiff(np.array(rgb), tile=(16, 16))
    yield "TIFF white is zero", tiff(np.array(images["L"]), photometric="miniswhite")
    for orientation in range(2, 9):
        yield f"PNG orientation {orientation}", saved(rgb, "PNG", exif=exif(orientation))
    yield "PNG orientation after the pixels", exif_last(saved(rgb, "PNG", exif=exif(6)))
    digits = exif(6).tobytes().hex()
    profile = f"\nexif\n{len(digits) // 2:8}\n{digits[:40]}\n{digits[40:]}\n"
    for chunk in ("tEXt", "zTXt", "iTXt"):
        info = png_text("Raw profile type exif", profile, chunk)
        yield f"PNG orientation in {chunk}, as ImageMagick writes it", saved(rgb, "PNG", pnginfo=info)
    info = png_text("exif", exif(6).tobytes().decode("latin-1"), "tEXt")
    yield "PNG orientation in a text chunk named exif", saved(rgb, "PNG", pnginfo=info)
    info = png_text("XML:com.adobe.xmp", '<x tiff:Orientation="8"/>', "iTXt")
    yield "PNG turned by XMP", saved(rgb, "PNG", pnginfo=info)
    for kind in ("JPEG", "WEBP", "TIFF"):
        yield f"{kind} orientation 7", saved(rgb, kind, exif=exif(7), lossless=True)


def rare_tiffs() -> Iterator[tuple[str, bytes]]:
    """Layouts that may be refused, but never misread."""
    picture = Image.fromarray(noise(3, 2)).resize((19, 11), Image.Resampling.BICUBIC)
    rgb, alpha = np.array(picture), noise(19, 11)[..., :1]
    for mode, compression in [("1", "packbits"), ("1", "group4"), ("1", "raw"), ("L", "tiff_lzw")]:
        file = saved(picture.convert(mode), "TIFF", compression=compression, tiffinfo={FILL_ORDER: 2})
        yield f"{mode} {compression} with its bits reversed", file
    pixels = {
        "rgb": ("rgb", rgb, ()),
        "grey with alpha": ("minisblack", np.dstack([rgb[..., :1], alpha]), ("unassalpha",)),
        "inverted grey with alpha": ("miniswhite", np.dstack([rgb[..., :1], alpha]), ("unassalpha",)),
        "grey with a spare": ("minisblack", np.dstack([rgb[..., :1], alpha]), ("unspecified",)),
        "rgb with alpha": ("rgb", np.dstack([rgb, alpha]), ("unassalpha",)),
        "rgb with a spare": ("rgb", np.dstack([rgb, alpha]), ("unspecified",)),
        "rgb with alpha and a spare": ("rgb", np.dstack([rgb, alpha, alpha]), ("unassalpha", "unspecified")),
        "cmyk": ("separated", np.dstack([rgb, alpha]), ()),
        "cmyk with a spare": ("separated", np.dstack([rgb, alpha, alpha]), ("unspecified",)),
    }
    layouts: dict[str, Json] = {
        "strips": {"rowsperstrip": 4},
        "tiles": {"tile": (16, 16), "compression": "zlib"},
        "predicted tiles": {"tile": (16, 16), "compression": "lzw", "predictor": True},
        "predicted strips": {"rowsperstrip": 4, "compression": "lzw", "predictor": True},
    }
    for (kind, (photometric, samples, extra)), layout, planar in product(
        pixels.items(), layouts, [False, True]
    ):
        options = layouts[layout] | {"photometric": photometric, "extrasamples": extra, "metadata": None}
        options["planarconfig"] = "separate" if planar else "contig"
        file = tiff(samples.transpose(2, 0, 1) if planar else samples, **options)
        yield f"{kind} in {'planar ' * planar}{layout}", file


def record_rare_tiffs() -> Iterator[Json]:
    """Those that Pillow cannot read have no pixels, and must be refused."""
    for name, file in rare_tiffs():
        try:
            yield from record_formats([(name, file)])
        except (OSError, ValueError):
            yield {"name": name, "width": 0, "file": base64.b64encode(file).decode(), "rgb": ""}


def record_formats(named: Iterable[tuple[str, bytes]]) -> Iterator[Json]:
    for name, file in named:
        image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        # Pillow clips 16-bit grey, which turns a whole picture white. tengen scales it.
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
        pixels = np.asarray(convert_to_rgb(image, return_numpy=True))
        encoded = {
            "file": base64.b64encode(file).decode(),
            "rgb": base64.b64encode(pixels.tobytes()).decode(),
        }
        yield {"name": name, "width": image.width} | encoded


def record_tiles(config: Json, settings: Json, sizes: str, detail: str = "auto", **arguments: Any) -> Json:
    """`arguments` make transformers do what tengen does at this detail, and within its default cap."""
    cases = []
    for size in sizes.split():
        width, height = map(int, size.split("x"))
        picture, raw = Image.fromarray(noise(width, height)), {"do_rescale": False, "do_normalize": False}
        patch = config["vision_config"]["patch_size"]
        if config["model_type"] == "qwen3_vl":
            qwen = Qwen2VLImageProcessorPil(**(deepcopy(settings) | raw | arguments))(picture)
            _, rows, columns = map(int, qwen["image_grid_thw"][0])
            squares = qwen["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[
                ..., 0, :, :
            ]
            tiles = squares.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * patch, columns * patch)
            features = rows * columns // 4
        elif config["model_type"] == "gemma4":
            gemma = Gemma4ImageProcessorPil(**(settings | raw | arguments))(picture)
            columns, rows = map(int, gemma["image_position_ids"][0].max(0) + 1)
            patches = gemma["pixel_values"][0][: rows * columns].reshape(rows, columns, patch, patch, 3)
            tiles = patches.transpose(4, 0, 2, 1, 3).reshape(1, 3, rows * patch, columns * patch)
            features = int(gemma["num_soft_tokens_per_image"][0])
        elif config["model_type"] == "gemma3":
            tiles = Gemma3ImageProcessorPil(**(settings | raw | arguments))(picture)["pixel_values"]
            features = len(tiles) * config["mm_tokens_per_image"]
        elif config["model_type"] == "idefics3":
            idefics = Idefics3ImageProcessorPil(**(settings | raw))
            tiles = idefics([picture], **arguments)["pixel_values"][0]
            features = len(tiles) * (tiles.shape[-1] // patch // config["scale_factor"]) ** 2
        else:
            counter = LlavaNextProcessor.__new__(LlavaNextProcessor)
            counter.image_processor = LlavaNextImageProcessorPil(**(settings | raw))
            counter.patch_size, counter.num_additional_image_tokens = patch, 0
            tiles = counter.image_processor(picture)["pixel_values"][0]
            features = counter._get_number_of_features(height, width, *tiles.shape[-2:])
        digest = hashlib.sha256(np.asarray(tiles).astype(np.uint8).transpose(0, 2, 3, 1).tobytes())
        cases.append({"width": width, "height": height, "features": features, "sha256": digest.hexdigest()})
    return {"config": config, "settings": settings, "detail": detail, "cases": cases}


def tilings() -> Iterator[Json]:
    def idefics(tile: int, longest: int) -> Json:
        return {"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": longest}}

    smol = {"model_type": "idefics3", "scale_factor": 4, "vision_config": {"patch_size": 16}}
    llava = {"model_type": "llava_next", "vision_config": {"image_size": 336, "patch_size": 14}}
    odd = "1x1 2x3 64x64 65x63 300x451 451x300 900x200 3000x2 2x3000 1x5000 333x1001 700x699"
    yield record_tiles(smol, idefics(512, 2048), "451x300 4032x3024")
    yield record_tiles(smol, idefics(64, 256), odd)
    yield record_tiles(smol, idefics(64, 256), odd, "low", do_image_splitting=False)
    yield record_tiles(smol, idefics(64, 150) | {"resample": 2}, odd)
    yield record_tiles(smol, idefics(64, 256) | {"do_resize": False}, "20x30 64x64 65x63 200x90")
    yield record_tiles(llava, {"size": 336, "crop_size": 336}, f"{odd} 336x336 672x672 1024x1024 1008x336")

    qwen = {"model_type": "qwen3_vl", "vision_config": {"patch_size": 16}}
    published = {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    usual = "1x1 2x3 48x80 272x304 451x300 900x200 2000x10 11x2000 1024x768 1920x1080"
    yield record_tiles(qwen, published, usual)
    yield record_tiles(qwen, published, "4032x3024 1500x1500", max_pixels=2048 * 1024)
    yield record_tiles(qwen, published, "451x300 1024x768", "low", max_pixels=256 * 1024)
    yield record_tiles(qwen, {"patch_size": 16, "min_pixels": 3136, "max_pixels": 50176}, usual)
    gemma4 = {"model_type": "gemma4", "vision_config": {"patch_size": 16}}
    yield record_tiles(gemma4, {}, f"{odd} 672x960 1024x768")
    yield record_tiles(gemma4, {}, odd, "low", max_soft_tokens=70)
    yield record_tiles(gemma4, {}, "451x300 4032x3024", "high", max_soft_tokens=1120)
    gemma3 = {"model_type": "gemma3", "mm_tokens_per_image": 4, "vision_config": {"patch_size": 14}}
    crops = {"min_crop_size": 256, "max_num_crops": 4, "min_ratio_to_activate": 1.2}
    scan: Json = {f"pan_and_scan_{name}": value for name, value in crops.items()} | {"do_pan_and_scan": True}
    yield record_tiles(gemma3, {}, odd)
    yield record_tiles(gemma3, {}, f"{odd} 511x300 600x500 599x500 901x300 257x2001 1024x768", "high", **scan)


if __name__ == "__main__":
    PICTURES.mkdir(parents=True, exist_ok=True)
    for name, lines in {
        "formats": record_formats(files()),
        "rare": record_rare_tiffs(),
        "tiles": tilings(),
    }.items():
        (PICTURES / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
