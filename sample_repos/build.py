"""Fill a sample repository with the files that git doesn't hold."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

import onnx

from repotool.errors import ExitStatus, RepotoolError
from repotool.files import write_atomically

CHECKPOINTS = {
    "sentiment": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "image": "microsoft/resnet-50",
}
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


def build(sample, repository):
    if sample in CHECKPOINTS:
        command = ["init", CHECKPOINTS[sample], "--repo", str(repository), "--name", sample]
        if status := subprocess.run([sys.executable, "-m", "repotool", *command]).returncode:
            sys.exit(status)
        return
    source = Path(__file__).parent / sample
    if repository != source:
        shutil.copytree(source, repository)
    write_atomically(repository / "smoother/1/model.onnx", onnx.parser.parse_model(SMOOTHER).SerializeToString())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sample", choices=[*CHECKPOINTS, "sensor"])
    parser.add_argument("--out", type=Path, help="build a copy in this new folder, and not in place")
    arguments = parser.parse_args()
    repository = arguments.out or Path(__file__).parent / arguments.sample
    try:
        build(arguments.sample, repository)
    except (RepotoolError, OSError) as error:
        parser.exit(ExitStatus.COULD_NOT_RUN, f"error: {error}\n")
    print(f"Built. Serve it with: repotool serve {repository}")


if __name__ == "__main__":
    main()
