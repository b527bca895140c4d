"""Fill a sample repository with the files that git doesn't hold: weights, a vocabulary and labels."""

import argparse
import logging
import shutil
import sys
import warnings
from pathlib import Path

import onnx

from repotool.errors import ExitStatus, RepotoolError
from repotool.extras import require
from repotool.files import write_atomically

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
SMOOTHER = """
<ir_version: 9, opset_import: ["" : 17]>
smoother (float[n, 1] reading, bool[n, 1] start, float[n, 1] before) => (float[n, 1] average, float[n, 1] after)
<float weight = {0.25}> {
    change = Sub(reading, before)
    step = Mul(change, weight)
    moved = Add(before, step)
    average = Where(start, reading, moved)
    after = Identity(average)
}
"""


def build_sentiment(repository):
    tokenizer = pretrained("AutoTokenizer", DISTILBERT)
    write_atomically(repository / "tokenizer/1/tokenizer.json", tokenizer.backend_tokenizer.to_str())
    encoded = tokenizer(["One text.", "And a longer one."], padding=True, return_tensors="pt")
    example = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    model = pretrained("AutoModelForSequenceClassification", DISTILBERT)
    export(model, example, {0: "batch", 1: "length"}, repository / "classifier/1/model.onnx")


def build_image(repository):
    model = pretrained("AutoModelForImageClassification", RESNET)
    labels = "".join(f"{label}\n" for _, label in sorted(model.config.id2label.items()))
    write_atomically(repository / "label/1/labels.txt", labels)
    example = {"pixel_values": needed("torch").zeros(2, 3, 224, 224)}
    export(model, example, {0: "batch"}, repository / "resnet/1/model.onnx")


def build_sensor(repository):
    write_atomically(repository / "smoother/1/model.onnx", onnx.parser.parse_model(SMOOTHER).SerializeToString())


def needed(module):
    return require(module, "samples", "This sample")


def pretrained(kind, name):
    needed("torch")
    try:
        return getattr(needed("transformers"), kind).from_pretrained(name)
    except OSError as error:
        raise RepotoolError(
            f"{name} could not be downloaded: {error}", "The sensor sample needs no network."
        ) from error


def export(model, example, variable_axes, path):
    needed("onnxscript")
    print(f"Exporting {path}", file=sys.stderr)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = needed("torch").onnx.export(
            model.eval(),
            kwargs=example,
            dynamic_shapes=dict.fromkeys(example, variable_axes),
            output_names=["logits"],
            dynamo=True,
            verbose=False,
        )
    write_atomically(path, program.model_proto.SerializeToString())


def main():
    builders = {"sentiment": build_sentiment, "image": build_image, "sensor": build_sensor}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", choices=builders)
    parser.add_argument("--out", type=Path, help="build a copy in this new folder, and not in place")
    arguments = parser.parse_args()
    repository = Path(__file__).parent / arguments.sample
    try:
        if arguments.out:
            repository = shutil.copytree(repository, arguments.out)
        builders[arguments.sample](repository)
    except (RepotoolError, OSError) as error:
        parser.exit(ExitStatus.COULD_NOT_RUN, f"error: {error}\n")
    print(f"Built. Serve it with: repotool serve {repository}")


if __name__ == "__main__":
    main()
