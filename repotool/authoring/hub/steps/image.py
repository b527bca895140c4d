"""JPEG and PNG files to the pixels that the model was trained on, as preprocessing.json says."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MOST_PIXELS = 1 << 26  # Once resized. A small file of a long thin strip could otherwise take all the memory.


class Step:
    def __init__(self, folder: Path, parameters: Mapping[str, str]) -> None:
        self.recipe = json.loads((folder / "preprocessing.json").read_bytes())

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"pixel_values": np.stack([pixels(decode(file), self.recipe) for file in inputs["image"].flat])}


def decode(file: bytes) -> Image.Image:
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=["JPEG", "PNG"])).convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"not a usable JPEG or PNG file: {error}") from error


def pixels(image: Image.Image, recipe: Mapping[str, Any]) -> np.ndarray:
    """`resize` is the shorter side, or the height and the width. `crop` is taken from the middle."""
    resize, (height, width) = recipe["resize"], recipe["crop"]
    size = [int(resize[0] * side / min(image.size)) for side in image.size] if len(resize) == 1 else resize[::-1]
    if size[0] * size[1] > MOST_PIXELS:
        raise ValueError(f"an image of {image.width} by {image.height} pixels is too thin")
    halve = round if recipe["rounds_crop"] else int
    left, top = halve((size[0] - width) / 2), halve((size[1] - height) / 2)
    cropped = image.resize((size[0], size[1]), recipe["resample"]).crop((left, top, left + width, top + height))
    channels = np.asarray(cropped).transpose(2, 0, 1)[recipe["channels"]]
    scale, offset = (np.array(recipe[key], np.float32).reshape(-1, 1, 1) for key in ("scale", "offset"))
    return np.asarray(channels * scale + offset)
