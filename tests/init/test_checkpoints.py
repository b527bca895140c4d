"""`init` on Hugging Face checkpoints. The served answers are compared with the libraries' own."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from repotool.authoring.hub.pretrained import import_library
from tests.support.cli import program_or_skip, run_repotool
from tests.support.encoders import LABELS, VOCABULARY, sentences
from tests.support.served_models import Client, write_adder
from tests.support.server import running_server

torch = pytest.importorskip("torch")
transformers = import_library("transformers") if find_spec("transformers") else pytest.importorskip("transformers")
Image = pytest.importorskip("PIL.Image")
TEXTS = [*sentences(7), "Zoë met the UN's envoy in Kraków. " * 120]
REAL = {
    "embedding": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "text": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "token": "dslim/bert-base-NER",
    "image": "microsoft/resnet-50",
    "timm": "timm/resnet18.a1_in1k",
}


def write_tiny(kind, folder):
    torch.manual_seed(0)
    names = {"id2label": dict(enumerate(LABELS[:1] if kind == "rerank" else LABELS))}
    if kind == "image":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", **names)
        transformers.ResNetForImageClassification(config).save_pretrained(folder)
        return transformers.ConvNextImageProcessorPil(size={"shortest_edge": 48}, crop_pct=0.9).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(VOCABULARY) + 1, max_position_embeddings=50, initializer_range=0.5, **sizes, **names
    )
    head = {"embedding": "Model", "rerank": "ForSequenceClassification", "token": "ForTokenClassification"}[kind]
    getattr(transformers, f"Bert{head}")(config).save_pretrained(folder)
    transformers.BertTokenizer({word: n for n, word in enumerate([*VOCABULARY, "[MASK]"])}).save_pretrained(folder)
    if kind == "embedding":  # As sentence-transformers 2 saved its models, and as most of the Hub's still are.
        modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
        listed = [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{name}"}
            for n, (path, name) in enumerate(modules)
        ]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 30, "do_lower_case": false}')
        (folder / "1_Pooling").mkdir()
        pooling = {"word_embedding_dimension": 16, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return None


def photographs():
    chance = np.random.default_rng(1)
    for size, mode, kind in (((211, 140), "RGB", "JPEG"), ((90, 333), "L", "JPEG"), ((301, 300), "RGBA", "PNG")):
        image = Image.fromarray(chance.integers(0, 256, (5, 5, 3), np.uint8)).resize(size).convert(mode)
        image.save(file := io.BytesIO(), kind)
        yield file.getvalue()


def cases_of(kind, source):
    """Rows to send, and for each the outputs that the library gives."""
    if kind == "embedding":
        model = import_library("sentence_transformers").SentenceTransformer(str(source))
        return [({"text": text}, {"embedding": model.encode(text)}) for text in TEXTS]
    if kind == "timm":
        timm = import_library("timm")
        network = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        images = {file: Image.open(io.BytesIO(file)).convert("RGB") for file in photographs()}
        return [({"image": file}, {"logits": network(prepare(image)[None])[0]}) for file, image in images.items()]
    head = {"image": "Image", "token": "Token"}.get(kind, "Sequence")
    network = getattr(transformers, f"AutoModelFor{head}Classification").from_pretrained(source)
    if kind == "image":
        loader = import_library("transformers.models.auto.image_processing_auto").AutoImageProcessor
        prepare, rows = loader.from_pretrained(source, backend="pil"), [{"image": file} for file in photographs()]
        inputs = [prepare(Image.open(io.BytesIO(row["image"])).convert("RGB"), return_tensors="pt") for row in rows]
    else:
        rows = [
            {"text": text, **({"text_pair": TEXTS[n - 1]} if kind == "rerank" else {})} for n, text in enumerate(TEXTS)
        ]
        tokenizer, most = transformers.AutoTokenizer.from_pretrained(source), network.config.max_position_embeddings
        inputs = [tokenizer(*row.values(), truncation=True, max_length=most, return_tensors="pt") for row in rows]
    cases = []
    for row, tensors in zip(rows, inputs, strict=True):
        logits = network(**tensors).logits[0]
        scores = logits.sigmoid() if kind == "rerank" else logits.softmax(-1)
        labels = [network.config.id2label[index].encode() for index in logits.argmax(-1).reshape(-1).tolist()]
        cases.append((row, {"logits": logits, "score": scores.amax(-1).reshape(-1), "label": labels}))
    return cases


def check_answers(server, cases):
    def ask(rows, outputs=None):
        client = Client(server, "grpc")
        inputs = {name: np.array([[row[name]] for row in rows], object) for name in rows[0]}
        return client.infer("p", inputs, outputs=outputs and list(map(client.module.InferRequestedOutput, outputs)))

    def compare(actual, wanted):
        if isinstance(wanted, list):
            assert actual[: len(wanted)].tolist() == wanted
        else:
            np.testing.assert_allclose(actual[: len(wanted)], wanted, atol=2e-3, rtol=1e-3)

    rows = [row for row, _ in cases]
    together = ask(rows)
    with ThreadPoolExecutor(16) as senders:
        at_once = list(senders.map(lambda row: ask([row]), rows * 2))
    for number, (row, expected) in enumerate(cases):
        for name, wanted in expected.items():
            alone = ask([row], [name]).as_numpy(name)[0]
            assert len(alone) == len(wanted) == len(at_once[number].as_numpy(name)[0])
            for actual in (alone, at_once[number].as_numpy(name)[0], together.as_numpy(name)[number]):
                compare(actual, wanted)
    with pytest.raises(InferenceServerException, match=r"utf-8|not a usable"):
        ask([dict.fromkeys(rows[0], b"\xff")])


def init_and_serve(kind, source, repository, **server):
    process = run_repotool("init", source, "--repo", repository, "--name", "p")
    assert process.returncode == 0, process.stderr
    assert run_repotool("validate", repository, "--strict").stdout.endswith("no faults.\n")
    with torch.no_grad():
        cases = cases_of(kind, source)
    with running_server(repository, **server) as running:
        check_answers(running, cases)


@pytest.mark.parametrize("kind", ["embedding", "rerank", "token", "image"])
def test_a_local_checkpoint(tmp_path, kind):
    write_tiny(kind, tmp_path / "checkpoint")
    init_and_serve(kind, tmp_path / "checkpoint", tmp_path / "models")
    assert "torch" not in "".join(path.read_text() for path in tmp_path.glob("models/*/1/*.[pt][yx]*"))
    assert b"site-packages" not in (tmp_path / "models/p_model/1/model.onnx").read_bytes()


@pytest.mark.integration
@pytest.mark.parametrize("server", ["serve", "tritonserver"])
@pytest.mark.parametrize("kind", REAL)
def test_a_model_on_the_hub(tmp_path, kind, server):
    """Triton needs its ONNX backend, and `tokenizers` and `pillow` in its Python."""
    if kind == "timm" and not find_spec("timm"):
        pytest.skip("timm is not installed")
    options = {"command": [program_or_skip(server)]} if server == "tritonserver" else {}
    if options and not has_onnx_backend(tmp_path / "probe"):
        pytest.skip("this Triton has no ONNX backend")
    init_and_serve(kind, REAL[kind], tmp_path / "models", **options)
    assert len(json.loads((tmp_path / "models/p_model/1/source.json").read_text())["revision"]) == 40


def has_onnx_backend(repository):
    write_adder(repository, "adder", 1)
    with running_server(
        repository, "--exit-on-error=false", "--strict-readiness=false", command=["tritonserver"]
    ) as server:
        return server.call("/v2/models/adder/ready")[0] == 200


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"architectures": ["BertForQuestionAnswering"]}, [], "Export it to ONNX"),
        ({"architectures": ["BertForMaskedLM"], "vocab_size": 9}, [], "--task embedding"),
        ({"architectures": ["LlamaForCausalLM"]}, [], "--backend vllm"),
        ({"architectures": ["BertForTokenClassification"]}, ["--task=rerank"], "is a model for token-classification"),
        ({"architectures": ["BertForTokenClassification"]}, ["--revision=v2"], "has no revisions"),
    ],
)
def test_another_task_is_refused_with_what_to_do(tmp_path, config, flags, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    process = run_repotool("init", tmp_path, "--repo", tmp_path / "models", *flags)
    assert (process.returncode, (tmp_path / "models").exists()) == (2, False)
    assert message in process.stderr


def test_no_code_of_a_checkpoint_is_run(tmp_path):
    config = {"architectures": ["OwnForSequenceClassification"], "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "needs code of its own" in run_repotool("init", tmp_path, "--repo", tmp_path / "models").stderr
    assert not (tmp_path / "ran").exists()


def test_an_untrained_head_is_refused(tmp_path):
    write_tiny("embedding", tmp_path / "encoder")
    write_tiny("token", tmp_path / "tagger")
    shutil.copy(tmp_path / "encoder/model.safetensors", tmp_path / "tagger")
    assert "lacks the weights of classifier" in run_repotool("init", "tagger", cwd=tmp_path).stderr


def test_a_repository_may_hold_a_config_json(tmp_path):
    write_adder(tmp_path, "adder", 1, settings=None)
    (tmp_path / "config.json").write_text('{"env": "prod"}')
    assert run_repotool("init", tmp_path).returncode == 0


def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path):
    process = run_repotool("init", "modles/model.onnx", cwd=tmp_path)
    assert process.returncode == 2
    assert "Hub" not in process.stderr
