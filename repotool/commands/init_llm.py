"""`repotool init` for language models: its options, and the choice among the layouts."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from repotool.authoring.drafting import Draft, check_name, checkpoint_name
from repotool.authoring.layout import contents_of
from repotool.authoring.llm.engine_pipeline import draft_engine_pipeline, require_as_built
from repotool.authoring.llm.llm_api import draft_llm_api
from repotool.authoring.llm.options import LlmOptions
from repotool.authoring.llm.placeholders import fill_templates, read_templates
from repotool.authoring.llm.vllm import draft_vllm
from repotool.errors import RepotoolError
from repotool.llm.built_engine import is_engine_folder, read_engine
from repotool.llm.checkpoint import open_checkpoint
from repotool.precision import Precision
from repotool.repository.model import CONFIG_FILE

Files = dict[Path, Path | str]


class LlmBackend(StrEnum):
    VLLM = "vllm"
    TENSORRTLLM = "tensorrtllm"


BackendOption = Annotated[
    LlmBackend | None,
    Option(case_sensitive=False, help="For a language model: PATH is a Hugging Face name or folder, or an engine."),
]
WeightPrecision = Annotated[Precision | None, Option(case_sensitive=False, help="Of a language model's weights.")]
CachePrecision = Annotated[Precision | None, Option(case_sensitive=False, help="Of its KV cache.")]
TensorParallel = Annotated[int | None, Option(min=1, max=1024, metavar="N", help="The GPUs to split it over.")]
MaxLength = Annotated[int | None, Option(min=2, metavar="TOKENS", help="Its longest prompt and answer together.")]
Tokenizer = Annotated[str | None, Option(metavar="NAME_OR_DIR", help="Its tokenizer, which an engine lacks.")]
Checkout = Annotated[Path | None, Option(metavar="DIR", help="A clone of TensorRT-LLM, for NVIDIA's model.py.")]
Engine = Annotated[Path | None, Option(metavar="DIR", help="The built engine to fill NVIDIA's templates from.")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="An engine argument, or a template's ${NAME}.")
]


def new_model(
    source: Path, backend: LlmBackend, repository: Path, name: str | None, options: LlmOptions, checkout: Path | None
) -> tuple[Files, list[str]]:
    """The files to write, and notes for the user."""
    name = checkpoint_name(source) if name is None else name
    check_name(name)
    drafts = _draft(source, backend, name, options, checkout)
    files = {path: content for draft in drafts for path, content in contents_of(draft, repository).items()}
    return files, [note for draft in drafts for note in draft.notes]


def _draft(source: Path, backend: LlmBackend, name: str, options: LlmOptions, checkout: Path | None) -> list[Draft]:
    is_engine = source.is_dir() and is_engine_folder(source)
    if checkout and (is_engine or backend is LlmBackend.VLLM):
        raise RepotoolError("Only TensorRT-LLM's LLM API layout needs NVIDIA's files.", "Leave --checkout out.")
    if is_engine and backend is LlmBackend.VLLM:
        raise RepotoolError(f"{source} is a TensorRT-LLM engine.", "Give --backend tensorrtllm.")
    if is_engine:
        return draft_engine_pipeline(read_engine(source), name, options)
    checkpoint = open_checkpoint(str(source))
    if backend is LlmBackend.VLLM:
        return [draft_vllm(checkpoint, name, options)]
    return [draft_llm_api(checkpoint, name, options, checkout)]


def filled_copy(
    source: Path, repository: Path | None, options: LlmOptions, engine: Path | None
) -> tuple[Files, list[str]]:
    """The templates under `source`, filled: in place, or with the rest of their models in `repository`."""
    built = read_engine(engine) if engine else None
    if built:
        require_as_built(built, options)
    elif options.precision or options.cache_precision or options.tensor_parallel or options.max_length:
        raise RepotoolError("Precision, parallelism and length are fixed when the engine is built.", "Leave those out.")
    texts, notes = fill_templates(read_templates(source), options, built)
    files: Files = dict(texts)
    if repository:
        is_one_model = (source / CONFIG_FILE).exists()
        models = [source] if is_one_model else [config.parent for config in sorted(source.glob(f"*/{CONFIG_FILE}"))]
        files = {
            repository / model.resolve().name / file.relative_to(model): texts.get(file, file)
            for model in models
            for file in sorted(model.rglob("*"))
            if file.is_file() and "__pycache__" not in file.parts
        }
    return files, notes
