"""Loading image classifiers, from transformers and from timm."""

import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from repotool.authoring.hub.download import Snapshot
from repotool.authoring.hub.pretrained import (
    Pretrained,
    Request,
    StepFiles,
    import_library,
    labelling,
    labelling_of,
    load_pretrained,
)
from repotool.authoring.hub.steps.image import decode, pixels
from repotool.errors import RepotoolError
from repotool.tensors.wire import Array

Preprocess = Callable[[Image.Image], Array]
# Their margins are odd and even, since libraries round the place of a crop in different ways.
_TRIAL_SIZES = ((640, 427), (333, 500), (301, 203), (97, 131), (513, 384), (450, 457), (719, 400), (256, 256))
_USUAL_CROP = 224 / 256
_ROUNDING = 1e-4


def load_image_classifier(snapshot: Snapshot) -> Pretrained:
    network = load_pretrained("AutoModelForImageClassification", snapshot)
    loader = import_library("transformers.models.auto.image_processing_auto").AutoImageProcessor
    processor = loader.from_pretrained(snapshot.folder, trust_remote_code=False, backend="pil")

    def preprocess(image: Image.Image) -> Array:
        return np.ascontiguousarray(processor(image)["pixel_values"][0], np.float32)

    size = dict(processor.size)
    sides = [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]
    share = getattr(processor, "crop_pct", None) or _USUAL_CROP
    step = _resizing(snapshot, preprocess, sides, share, int(processor.resample))
    return _original(
        "transformers", network, lambda x: network(x).logits, preprocess, step, labelling_of(network.config)
    )


def load_timm_classifier(snapshot: Snapshot) -> Pretrained:
    timm = import_library("timm")
    network = timm.create_model(f"local-dir:{snapshot.folder}", pretrained=True, exportable=True).eval()
    settings = timm.data.resolve_model_data_config(network)
    transform = timm.data.create_transform(**settings)

    def preprocess(image: Image.Image) -> Array:
        return np.asarray(transform(image))

    resample = Image.Resampling[settings["interpolation"].upper()]
    step = _resizing(snapshot, preprocess, list(settings["input_size"][1:]), settings["crop_pct"], int(resample))
    return _original("timm", network, network, preprocess, step, labelling(_timm_labels(timm, network)))


def _timm_labels(timm: Any, network: Any) -> list[str]:
    if names := network.pretrained_cfg.get("label_names"):
        return list(map(str, names))
    subset, classes = timm.data.infer_imagenet_subset(network), range(network.num_classes)
    return list(map(timm.data.ImageNetInfo(subset).index_to_description if subset else "LABEL_{}".format, classes))


def _original(
    library: str, network: Any, run: Callable[[Any], Any], preprocess: Preprocess, step: StepFiles, labels: StepFiles
) -> Pretrained:
    def answer(request: Request) -> Array:
        batch = import_library("torch").from_numpy(preprocess(decode(request["image"].item()))[np.newaxis])
        return np.asarray(run(batch).detach())

    trials = []
    for image in itertools.islice(_trial_images(), 3):
        image.save(file := io.BytesIO(), "PNG")
        trials.append({"image": np.array([[file.getvalue()]], object)})
    return Pretrained(
        library, network, lambda inputs: run(inputs["pixel_values"]), ["pixel_values"], step, labels, trials, answer
    )


def _resizing(
    snapshot: Snapshot, preprocess: Preprocess, sides: Sequence[int], share: float, resample: int
) -> StepFiles:
    """Each family of models reads the same settings in its own way, so the recipe is the one that gives its pixels."""
    black, red, white = (
        preprocess(Image.new("RGB", (64, 64), colour))[:, 0, 0] for colour in ("black", "red", "white")
    )
    images = list(_trial_images())
    wanted = list(map(preprocess, images))
    colours = {
        "channels": [0, 1, 2] if red[0] != black[0] else [2, 1, 0],
        "scale": ((white - black) / 255).tolist(),
        "offset": black.tolist(),
    }
    shapes = [sides[:1], [sides[0], sides[-1]]]
    resizes = [*shapes, *([int(side / share) for side in shape] for shape in shapes)]
    for resize, rounds_crop in itertools.product(resizes, (False, True)):
        recipe = {"resize": resize, "resample": resample, "crop": wanted[0].shape[1:], "rounds_crop": rounds_crop}
        recipe |= colours
        made = (pixels(image, recipe) for image in images)
        if len(black) == 3 and all(map(_are_alike, made, wanted)):
            return StepFiles("image", {}, {"preprocessing.json": json.dumps(recipe) + "\n"}, ["pillow>=10"])
    raise RepotoolError(
        f"{snapshot.source} prepares its images by more than a resize, a central crop and a scale for each colour.",
        "Export the model to ONNX, and write its step with `repotool init --scaffold python`.",
    )


def _are_alike(one: Array, other: Array) -> bool:
    return one.shape == other.shape and bool(np.abs(one - other).max() <= _ROUNDING * np.abs(other).max())


def _trial_images() -> Iterator[Image.Image]:
    random = np.random.default_rng(0)
    for size in _TRIAL_SIZES:
        yield Image.fromarray(random.integers(0, 256, (12, 12, 3), np.uint8)).resize(size, Image.Resampling.BICUBIC)
