"""How much of each model file `validate` reads from a local S3 server.

python -m benchmarks.cloud_reads MODEL_FILE...
"""

import os
import sys
import tempfile
from pathlib import Path

from repotool.authoring.drafting import draft_model
from repotool.authoring.layout import link_model
from repotool.cloud import local_repository
from repotool.units import format_size
from repotool.validate.review import Scope, review
from tests.support.object_store import running_s3


def main(files: list[Path]) -> None:
    with running_s3() as store, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(store.environment)
        store.client.create_bucket(Bucket="models")
        for number, file in enumerate(files):
            repository = link_model(draft_model(file, "model"), Path(scratch, str(number))).parent
            store.upload(repository, "models", str(number))
            store.requests.clear()
            with local_repository(f"s3://{store.address}/models/{number}", lazy=True) as path:
                passed = review(Scope(path)).passed
            size = sum(each.stat().st_size for each in repository.rglob("*") if each.is_file())
            read = store.bytes_read("")
            print(
                f"{file}: {format_size(read)} of {format_size(size)} ({read / size:.1%}) "
                f"in {len(store.requests)} requests; {'passed' if passed else 'failed'}"
            )


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
