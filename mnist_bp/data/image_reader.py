"""Reading image files, singly or as a dataset with one directory per class. Requires Pillow."""

import io
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mnist_bp.arrays import Shape, format_shape
from mnist_bp.data.dataset import MAX_INPUTS, ReadOptions, check_size
from mnist_bp.data.files import FileEntry
from mnist_bp.data.schema import InputSchema
from mnist_bp.data.table import RawTable
from mnist_bp.errors import UserError
from mnist_bp.utils.text import format_count

logger = logging.getLogger(__name__)

# Pillow rejects images of twice this size. Its default would reject a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = 125_000_000
warnings.filterwarnings("ignore", module="PIL")

MAX_PAGES = 1000
BLOCKED_FORMATS = {"EPS", "IPTC", "WMF"}  # Pillow would pass these to an external program, such as Ghostscript
ORIENTATION_TAG = 0x0112
ORIENTATION_TRANSPOSES = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))  # by EXIF orientation, 2-8
MAX_STROKE_COVERAGE = 0.3  # if a smaller fraction of the image is opaque, the opaque pixels are the strokes
DATASET_DECODE_SIZE = 256
FALLBACK_SIZE = 64  # the longer side for a dataset whose images are too large or have no common size
SHAPE_SAMPLE_COUNT = 200
MAX_GRAY_CHROMA = 2  # of 255: the most that compression makes the channels of a gray pixel differ
MAX_UNREADABLE_FRACTION = 0.01  # of one split


class Page(NamedTuple):
    name: str
    image: Image.Image
    scale: float  # pixels of the file per pixel of `image`

    def resize_to_array(self, height: int, width: int) -> NDArray[Any]:
        return np.asarray(self.image.resize((width, height), Image.Resampling.BOX))


def read_pages(entry: FileEntry, max_size: int, mode: str = "stretched") -> Iterator[Page]:
    """Yield every page of a TIFF, or the first frame of any other format, downsampled to about `max_size` pixels.

    `mode` is "color", "8-bit" or "16-bit" gray, or "stretched": 8-bit gray, with the maximum of a deeper image at 255.
    """
    try:
        with entry.open_raw() as file, Image.open(io.BytesIO(file.read()), formats=_get_formats()) as image:
            page_count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
            if page_count > MAX_PAGES:
                raise UserError(f"{entry.name} exceeds the limit of {MAX_PAGES:,} pages. Split it.")
            for index in range(page_count):
                if index:
                    image.seek(index)
                full_size = max(image.size)
                image.draft(None, (max_size // 2, max_size // 2))  # a JPEG decodes much faster at reduced size
                converted = _convert_image(image, max_size, mode)
                with suppress(Exception):  # unlike ImageOps.exif_transpose, this tolerates other malformed tags
                    converted = converted.transpose(ORIENTATION_TRANSPOSES[image.getexif()[ORIENTATION_TAG]])
                name = f"{entry.name}:{index + 1}" if page_count > 1 else entry.name
                yield Page(name, converted, full_size / max(converted.size))
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{entry.name} exceeds the limit of 250 megapixels. Scale it down.") from error
    except Exception as error:  # Pillow's decoders raise many exception types for a corrupt file
        reason = getattr(error, "strerror", None) or "it is corrupt, or is not an image"
        if entry.suffix in (".heic", ".heif") and "HEIF" not in _get_formats():
            reason = "HEIC requires the pi-heif package, which is not installed"
        raise UserError(f"Cannot read {entry.name}: {reason}. Use an image such as a PNG or JPEG, or a CSV.") from error


def read_sample_pages(entry: FileEntry, schema: InputSchema) -> Iterator[Page]:
    """Read a file as the images of a class directory are read."""
    return read_pages(entry, max(DATASET_DECODE_SIZE, *schema.shape), _select_mode(schema))


def _select_mode(schema: InputSchema) -> str:
    if schema.is_color or schema.is_legacy:
        return "color" if schema.is_color else "stretched"
    return "16-bit" if max(schema.value_range or [0]) > 2 * 255 else "8-bit"


def read_class_directories(
    name: str, entries: list[FileEntry], depth: int, options: ReadOptions
) -> tuple[RawTable, RawTable]:
    """Return the images, resized to one shape, and as their labels the component of their paths at `depth`."""
    schema = options.schema or _probe_images(entries, options)
    (height, width), resized_count = schema.shape[:2], 0
    check_size(name, (len(entries), *schema.shape), 1)
    images: NDArray[Any] = np.empty((len(entries), *schema.shape), np.uint8)
    labels: list[str] = []
    errors: list[UserError] = []
    for entry, page in _read_first_pages(entries, partial(read_sample_pages, schema=schema), errors):
        resized_count += page.image.size != (width, height)
        images = images.astype(np.float32, copy=False) if page.image.mode == "F" else images
        images[len(labels)] = page.resize_to_array(height, width)
        labels.append(entry.parts[depth])
    if len(errors) > MAX_UNREADABLE_FRACTION * len(entries):
        raise UserError(
            f"{name}: {len(errors):,} of {len(entries):,} images are unreadable, which is over "
            f"{MAX_UNREADABLE_FRACTION:.0%}. The first:\n{errors[0]}"
        )
    for error in errors:
        logger.warning(f"Skipping an image. {error}")
    notes = [f"{format_count(resized_count, 'image')} resized to {format_shape((height, width))}"] * bool(resized_count)
    if nested := [entry for entry in entries if len(entry.parts) > depth + 2]:
        notes.append(f"{len(nested):,} from subdirectories such as {'/'.join(nested[0].parts[depth:-1])}")
    return RawTable(name, images[: len(labels)], notes=notes), RawTable(name, np.array(labels))


def _read_first_pages(
    entries: list[FileEntry], read: Callable[[FileEntry], Iterator[Page]], errors: list[UserError]
) -> Iterator[tuple[FileEntry, Page]]:
    """Skip each unreadable file, and append its error to `errors`."""
    for entry in entries:
        try:
            yield entry, next(read(entry))
        except UserError as error:
            errors.append(UserError(str(error)))  # the original's traceback holds the file's content


def _probe_images(entries: list[FileEntry], options: ReadOptions) -> InputSchema:
    """Infer the shape and the bit depth from some of the files."""
    errors: list[UserError] = []
    subset = entries[:: 1 + len(entries) // SHAPE_SAMPLE_COUNT]
    read = partial(read_pages, max_size=DATASET_DECODE_SIZE, mode="native")
    if not (pages := [page for _, page in _read_first_pages(subset, read, errors)]):
        raise errors[0]
    height, width, *channels = options.requested_shape or _infer_size(pages)
    has_color = any(
        page.image.mode == "RGB" and np.ptp(np.asarray(page.image), axis=2).max() > MAX_GRAY_CHROMA for page in pages
    )
    peak = max(options.pixel_range or [float(np.asarray(page.image).max()) for page in pages])
    return InputSchema([height, width] + [3] * (channels == [3] if channels else has_color), value_range=[0, peak])


def _infer_size(pages: list[Page]) -> Shape:
    shapes = Counter((round(page.image.height * page.scale), round(page.image.width * page.scale)) for page in pages)
    shape, count = shapes.most_common(1)[0]
    if 2 * count > len(pages) and shape[0] * shape[1] <= MAX_INPUTS:
        return shape
    median_shape = np.median(list(shapes.elements()), axis=0)
    return tuple(max(1, round(side * min(1, FALLBACK_SIZE / median_shape.max()))) for side in median_shape)


@cache
def _get_formats() -> list[str]:
    with suppress(ImportError):
        import pi_heif

        pi_heif.register_heif_opener()
    Image.init()
    return [name for name in Image.ID if name not in BLOCKED_FORMATS]


def _convert_image(image: Image.Image, max_size: int, mode: str) -> Image.Image:
    """The mode "native" keeps both color and depth."""
    factor = -(-max(image.size) // max_size)
    if image.mode.startswith(("I", "F")):  # convert() would clip values of more than 8 bits instead of scaling them
        values = np.nan_to_num(np.asarray(image, np.float32))
        if mode not in ("stretched", "color"):
            return Image.fromarray(values / 257 if mode == "8-bit" and values.max() > 2 * 255 else values).reduce(
                factor
            )
        peak = 65535 if mode == "color" and image.mode != "F" else values.max() or 1
        image = Image.fromarray((values.clip(0, peak) * (255 / peak)).astype(np.uint8))
    file_mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("L", "1") else "RGB"
    reduced = (image if image.mode == file_mode else image.convert(file_mode)).reduce(factor)
    if mode in ("color", "native"):
        return Image.alpha_composite(Image.new("RGBA", reduced.size, "white"), reduced.convert("RGBA")).convert("RGB")
    gray = reduced if file_mode == "L" else _convert_to_grayscale(reduced)
    return Image.fromarray(np.asarray(gray, np.float32) * 257) if mode == "16-bit" else gray


def _convert_to_grayscale(image: Image.Image) -> Image.Image:
    # The unweighted mean of the channels keeps yellow strokes visible, which luminance does not.
    gray = image.convert("RGB").convert("L", (1 / 3, 1 / 3, 1 / 3, 0))
    return _flatten_alpha(gray, image.getchannel("A")) if image.mode == "RGBA" else gray


def _flatten_alpha(gray: Image.Image, alpha: Image.Image) -> Image.Image:
    """The opaque pixels are either the strokes themselves, or a background with strokes on it."""
    opacity = np.asarray(alpha)
    if opacity.min() == opacity.max():
        return gray
    opaque = np.asarray(gray)[opacity > 0.9 * opacity.max()]
    if opaque.size < MAX_STROKE_COVERAGE * opacity.size or np.ptp(opaque) < 25:
        return alpha
    return Image.composite(gray, Image.new("L", gray.size, int(np.median(opaque))), alpha)
