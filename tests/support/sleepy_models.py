"""Models whose cost is a sleep, so that what a measurement should find doesn't depend on the machine's speed."""

from tests.support.backends import write_python_model

TENSORS = """\
input [ { name: "x" data_type: TYPE_FP32 dims: [ 4 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 4 ] } ]
"""


def write_sleepy(
    repository, name="sleepy", batch_ms=20, config="instance_group [ { count: 1 kind: KIND_CPU } ]\n", on_load="pass"
):
    """A batch takes `batch_ms`, whatever its size. `on_load` is a statement that sees `config`."""
    folder = repository / name
    write_python_model(
        folder,
        f"""
        def initialize(self, args):
            config = json.loads(args["model_config"])
            {on_load}

        def execute(self, requests):
            time.sleep({batch_ms} / 1000)
            inputs = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
            return [pb.InferenceResponse([pb.Tensor("y", x)]) for x in inputs]
        """,
    )
    (folder / "config.pbtxt").write_text(f'# Keep me.\nbackend: "python"\nmax_batch_size: 8\n{TENSORS}{config}')
    return folder


def write_chain(repository, name, first, second):
    (repository / name / "1").mkdir(parents=True)
    steps = ", ".join(
        f'{{ model_name: "{model}" model_version: -1 '
        f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{result}" }} }}'
        for model, source, result in ((first, "x", "middle"), (second, "middle", "y"))
    )
    (repository / name / "config.pbtxt").write_text(
        f'platform: "ensemble"\nmax_batch_size: 4\n{TENSORS}ensemble_scheduling {{ step [ {steps} ] }}\n'
    )


def snapshot(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}
