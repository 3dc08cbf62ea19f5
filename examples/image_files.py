"""Images as bytes, [N, 3, size, size]: from CIFAR-10, Tiny ImageNet, a directory or an .npz.

Archives are read in memory: nothing is unpickled, and nothing is extracted.

A file does not state its pixels' range: a 16-bit PNG may hold 12 bits, and a mask only 0 and 1. So
the white level, the value that becomes 255, is measured once on a whole data set. A run stores it,
and scales every later image by it, so that a dark image stays dark.
"""

import math
import re
import sys
import tarfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

import common
from common import UserError

try:
    from PIL import Image, ImageOps
except ImportError:
    sys.exit("error: reading images needs Pillow; install it with: pip install -e '.[images]'")

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CIFAR_CHECKSUM = "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
CIFAR_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()
TINY_IMAGENET_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
TINY_IMAGENET_CHECKSUM = "md5:90528d7ca1a48142e341f4ef8d21d0de"
FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]  # PPM includes PGM and PBM
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
TEST_DIRECTORY_NAMES = ("test", "val", "valid", "validation")  # the first that exists is read

type Split = tuple[Tensor, list[str]]  # images, and the class of each
type WhiteLevels = dict[str, int]  # for each pixel type: "8-bit", or "wide" for any other


@dataclass
class ImageDataset:
    train: Split
    test: Split
    white_levels: WhiteLevels


def load_dataset(data: str, size: int, known_levels: WhiteLevels | None = None) -> ImageDataset:
    """Read --data. `known_levels` are the white levels of the run that it continues."""
    if data == "cifar10":
        name, read = "cifar10/cifar-10-binary.tar.gz", partial(read_cifar, size=size)
        return common.download_file(name, CIFAR_URL, read, CIFAR_CHECKSUM)
    if data == "tiny-imagenet":
        name, read = "tiny-imagenet/tiny-imagenet-200.zip", partial(read_tiny_imagenet, size=size)
        return common.download_file(name, TINY_IMAGENET_URL, read, TINY_IMAGENET_CHECKSUM)
    read_dataset = read_npz if data.endswith(".npz") else read_directory
    return read_dataset(Path(data), size, known_levels or {})


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort numbers by value, also inside a name: -1, 2, 10, class2, class10."""

    def get_sort_key(name: str) -> tuple[float, list[str | int], str]:
        value = float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else math.inf
        parts = [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
        return value, parts, name

    return sorted(set(names), key=get_sort_key)


# ---- The range of the pixels ---------------------------------------------------------------------


def get_pixel_type(pixels: np.ndarray) -> str:
    return "8-bit" if pixels.dtype == np.uint8 else "wide"


def measure_white_levels(arrays: Iterable[np.ndarray], known_levels: WhiteLevels) -> WhiteLevels:
    """Return `known_levels`, and for each other pixel type the least 2ⁿ − 1 that holds it."""
    maxima: dict[str, float] = {}
    for pixels in arrays:
        pixel_type = get_pixel_type(pixels)
        maxima[pixel_type] = max(maxima.get(pixel_type, 1), pixels.max().item())
    levels = dict(known_levels)
    for pixel_type, maximum in maxima.items():
        level = 2 ** math.ceil(maximum).bit_length() - 1
        # Under 7 bits, a new data set has a small range; a few later images may just be dark.
        has_small_range = level == 1 or (level < 127 and not known_levels)
        level = levels.setdefault(pixel_type, level if has_small_range else max(level, 255))
        if maximum > level:
            common.log_message(
                f"warning: {pixel_type} pixels reach {maximum}, and are clipped to the run's white "
                f"level of {level}; scale them to that range, or train from scratch with them"
            )
        elif level != 255:
            common.log_message(
                f"note: {pixel_type} pixels are read as 0 (black) to {level} (white)"
            )
    return levels


def convert_to_rgb(pixels: np.ndarray, size: int, white_levels: WhiteLevels) -> np.ndarray:
    """Scale the values to bytes and the image to a square. Return [size, size, 3]."""
    white_level = white_levels[get_pixel_type(pixels)]
    if white_level != 255:
        pixels = np.round(pixels * (255 / white_level))
    image = Image.fromarray(pixels.clip(max=255).astype(np.uint8))
    return np.asarray(remove_transparency(image).resize((size, size)))


def remove_transparency(image: Image.Image) -> Image.Image:
    """Return the image in RGB, on a white background."""
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def stack_images(arrays: Iterable[np.ndarray], size: int, white_levels: WhiteLevels) -> Tensor:
    images = np.stack([convert_to_rgb(pixels, size, white_levels) for pixels in arrays])
    return torch.from_numpy(images).permute(0, 3, 1, 2)  # in memory, the channels stay last


# ---- Image files ---------------------------------------------------------------------------------


@contextmanager
def open_image(file: Path | IO[bytes]) -> Iterator[Image.Image]:
    """Read the header alone. Any failure inside the block becomes an error that names the file."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=FORMATS)  # raises at over 89 megapixels
        with image:
            yield image
    except Exception as error:  # a damaged file can fail its decoder in any way
        name = file if isinstance(file, Path) else file.name
        raise UserError(f"{name}: cannot be read as an image ({error}); fix or remove it") from None


def read_pixels(file: Path | IO[bytes], size: int) -> np.ndarray:
    """Return the upright image: [H, W, 3] bytes, or [H, W] wide integers."""
    with open_image(file) as image:
        if image.mode == "F":
            raise ValueError("its pixels are floats; expected integers")
        image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes at a fraction of its size
        upright = ImageOps.exif_transpose(image)
        pixels = np.asarray(upright if image.mode.startswith("I") else remove_transparency(upright))
        if pixels.min() < 0:
            raise ValueError(f"it has a pixel of {pixels.min()}; expected 0 or more")
        return pixels


def read_image_files(
    files: list[Path], size: int, known_levels: WhiteLevels
) -> tuple[Tensor, WhiteLevels]:
    """Measure the white levels in a first pass, and scale the images by them in a second."""

    def iterate_measured_images() -> Iterator[np.ndarray]:
        is_full_range = False  # after one bright 8-bit image, the others need no first pass
        for file in files:
            with open_image(file) as image:
                is_8_bit = not image.mode.startswith("I")
            if not (is_8_bit and is_full_range):
                yield (pixels := read_pixels(file, size))
                is_full_range |= is_8_bit and bool(pixels.max() > 127)

    levels = measure_white_levels(iterate_measured_images(), known_levels)
    arrays = (read_pixels(file, size) for file in common.show_progress(files, "reading images"))
    return stack_images(arrays, size, levels), levels


def iterate_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files at any depth, except hidden ones. Follow each link that makes no loop."""
    resolved_path = directory.resolve()
    if not any(ancestor.is_relative_to(resolved_path) for ancestor in ancestors):
        for path in sorted(directory.iterdir()):
            if not path.name.startswith("."):
                yield from (
                    iterate_files(path, (*ancestors, resolved_path)) if path.is_dir() else [path]
                )


def find_image_files(directory: Path) -> list[Path]:
    files = list(iterate_files(directory))
    if skipped := [str(file) for file in files if file.suffix.lower() not in SUFFIXES]:
        common.log_message(f"note: skipped {len(skipped)} non-image files, such as {skipped[:3]}")
    if len(skipped) == len(files):
        raise UserError(f"{directory} has no image; add files in {', '.join(FORMATS)}")
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def find_labelled_files(split: Path) -> dict[Path, str]:
    """Return the class of each image file in `split`/<class>/."""
    files = find_image_files(split)
    if unlabelled_files := [file for file in files if file.parent == split]:
        raise UserError(f"{unlabelled_files[0]} has no class; move it into {split}/<class>/")
    file_to_directory = {file: file.relative_to(split).parts[0] for file in files}
    class_directories = {path.name for path in split.glob("[!._]*") if path.is_dir()}
    if empty_directories := class_directories - set(file_to_directory.values()):
        hint = f"remove it, or add files in {', '.join(FORMATS)}"
        raise UserError(f"{split / min(empty_directories)} has no image; {hint}")
    # macOS stores an accent as a character of its own.
    return {file: normalize("NFC", name) for file, name in file_to_directory.items()}


def read_directory(directory: Path, size: int, known_levels: WhiteLevels) -> ImageDataset:
    test_paths = [directory / name for name in TEST_DIRECTORY_NAMES if (directory / name).is_dir()]
    if not (directory / "train").is_dir() or not test_paths:
        layout = "a directory with train/<class>/ and either test/<class>/ or val/<class>/"
        raise UserError(f"--data {directory} must be cifar10, tiny-imagenet, an .npz, or {layout}")
    if test_paths[0].name != "test":
        common.log_message(f"note: there is no test/, so {test_paths[0]} is the test set")
    train, test = find_labelled_files(directory / "train"), find_labelled_files(test_paths[0])
    images, levels = read_image_files([*train, *test], size, known_levels)
    train_split = images[: len(train)], list(train.values())
    test_split = images[len(train) :], list(test.values())
    return ImageDataset(train_split, test_split, levels)


# ---- Arrays --------------------------------------------------------------------------------------


def read_array(path: Path, name: str) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if name not in arrays:
                raise ValueError(f"it needs an array {name}, and has {', '.join(arrays)}")
            if sum(member.file_size for member in arrays.zip.infolist()) > 2**32:
                raise ValueError("it holds more than the limit of 4 GiB")
            return arrays[name]
    except Exception as error:  # a damaged file can fail its reader in any way
        raise UserError(f"{path}: cannot be read ({error})") from None


def read_image_array(path: Path, name: str) -> np.ndarray:
    """Read [N, H, W], or 1, 3 or 4 channels, last or first. Return it with the channels last."""
    array, location = read_array(path, name), f"{path}, {name}"
    if array.ndim == 4 and array.shape[-1] not in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.ndim < 3 or array.shape[3:] not in ((), (3,), (4,)) or not array.size:
        raise UserError(f"{location}: expected shape [N, H, W] or [N, H, W, 3], not {array.shape}")
    if array.dtype.kind not in "buif" or not 0 <= array.min() <= array.max() < math.inf:
        raise UserError(f"{location}: expected finite pixel values of 0 or more")
    if array.dtype.kind in "bf" and array.max() <= 1:  # by convention, 1.0 is white
        return np.round(array * 255.0).astype(np.uint8)
    return array


def read_npz(path: Path, size: int, known_levels: WhiteLevels) -> ImageDataset:
    """Read x_train, y_train, x_test and y_test, as Keras names them."""
    arrays = {split: read_image_array(path, f"x_{split}") for split in ("train", "test")}
    levels = measure_white_levels(arrays.values(), known_levels)

    def read_split(split: str) -> Split:
        x, y = arrays[split], read_array(path, f"y_{split}")
        if y.size != len(x) or (y != y).any():  # NaN differs from itself
            raise UserError(f"{path}: y_{split} needs one label for each of {len(x)} images")
        labels = (y.astype(str) if y.dtype.kind == "S" else y).ravel().tolist()
        return stack_images(x, size, levels), [str(label) for label in labels]

    return ImageDataset(read_split("train"), read_split("test"), levels)


def read_unlabelled_images(
    path: Path, size: int, known_levels: WhiteLevels
) -> tuple[Tensor, list[common.JsonObject]]:
    """Read an image, a directory or an .npz's x_test. Return each image's file or index too."""
    if path.suffix == ".npz":
        array = read_image_array(path, "x_test")
        images = stack_images(array, size, measure_white_levels([array], known_levels))
        return images, [{"index": index} for index in range(len(images))]
    files = find_image_files(path) if path.is_dir() else [path]
    images, _ = read_image_files(files, size, known_levels)
    return images, [{"file": str(file)} for file in files]


# ---- The benchmarks' archives --------------------------------------------------------------------


def read_cifar(path: Path, size: int) -> ImageDataset:
    """A record is a label's byte, then 32 × 32 pixels, channel by channel."""
    with tarfile.open(path, "r|gz") as archive:
        members = ((Path(member.name).stem, archive.extractfile(member)) for member in archive)
        contents = {name: file.read() for name, file in members if file}
    levels = {"8-bit": 255}

    def read_split(names: list[str]) -> Split:
        content = b"".join(contents[name] for name in names)
        records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        arrays = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return stack_images(arrays, size, levels), [CIFAR_CLASSES[i] for i in records[:, 0]]

    train_names = [f"data_batch_{number}" for number in range(1, 6)]
    return ImageDataset(read_split(train_names), read_split(["test_batch"]), levels)


def read_tiny_imagenet(path: Path, size: int) -> ImageDataset:
    """Its test images have no labels, so its validation set is the test set."""
    root, levels = "tiny-imagenet-200", {"8-bit": 255}
    with zipfile.ZipFile(path) as archive:

        def read_split(name_to_label: dict[str, str]) -> Split:
            arrays = (read_pixels(archive.open(name), size) for name in name_to_label)
            return stack_images(arrays, size, levels), list(name_to_label.values())

        names = sorted(name for name in archive.namelist() if name.endswith(".JPEG"))
        train = {name: name.split("/")[2] for name in names if name.startswith(f"{root}/train/")}
        lines = archive.read(f"{root}/val/val_annotations.txt").decode().splitlines()
        test = {f"{root}/val/images/{file}": label for file, label, *_ in map(str.split, lines)}
        return ImageDataset(read_split(train), read_split(test), levels)
