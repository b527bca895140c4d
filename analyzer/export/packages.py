"""What Python models need beyond NVIDIA's image, and the Dockerfile that adds it."""

import ast
import re
import shlex
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from importlib import metadata

from analyzer.export.plan import DeploymentPlan
from analyzer.export.text import as_comment
from repotool.config.schema import parameter
from repotool.files import open_text
from repotool.repository import Model

# Where the name to install is not the one to import. OpenCV's usual build needs a display's libraries.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "faiss": "faiss-cpu",
    "google": "protobuf",
    "grpc": "grpcio",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
_NUMPY = re.compile(r"numpy(?![\w.-])", re.IGNORECASE)


def dockerfile(plan: DeploymentPlan) -> str:
    advice = "Check each name: one with no version may be only a guess from an import. NumPy stays as Triton has it."
    if not plan.requirements:
        return as_comment(["The models need nothing more than this image."]) + f"FROM {plan.image}\n"
    listed = "".join(f"      {shlex.quote(line)} \\\n" for line in plan.requirements)
    return (
        f"{as_comment([advice])}FROM {plan.image}\n"
        f"RUN printf '%s\\n' \\\n{listed}      > /tmp/requirements.txt \\\n"
        " && python3 -m pip list --format=freeze | sed -n '/^numpy==/p' > /tmp/constraints.txt \\\n"
        " && python3 -m pip install --no-cache-dir -r /tmp/requirements.txt -c /tmp/constraints.txt\n"
    )


def requirements(models: Sequence[Model], present: Collection[str]) -> list[str]:
    """A model's requirements.txt, or else its imports, at the versions that are installed here."""
    lines: list[str] = []
    imports: set[str] = set()
    for model in filter(_uses_images_python, models):
        folders = [model.folder, *(version.folder for version in model.versions)]
        files = [path for folder in folders if (path := folder / "requirements.txt").is_file()]
        for path in files:
            with open_text(path) as file:
                text = re.sub(r"(?m)(^|\s)#.*|\\\r?\n", "", file.read())
            lines += [line for line in map(str.strip, text.splitlines()) if line and not _NUMPY.match(line)]
        imports |= set() if files else imported_packages(model).difference(present)
    return list(dict.fromkeys([*lines, *_distributions(imports)]))


def imported_packages(model: Model) -> set[str]:
    """What a Python model needs from its image."""
    names, present = set(), {*sys.stdlib_module_names, "numpy", "triton_python_backend_utils"}
    for version in model.versions if _uses_images_python(model) else ():
        present |= {entry.stem for entry in version.folder.iterdir()}
        for source in [*version.folder.glob("*.py"), *version.folder.glob("*/*.py")]:
            with suppress(SyntaxError, ValueError):
                for node in ast.walk(ast.parse(source.read_bytes())):
                    if isinstance(node, ast.Import):
                        names |= {alias.name for alias in node.names}
                    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                        names.add(node.module)
    return {name.partition(".")[0] for name in names} - present


def _uses_images_python(model: Model) -> bool:
    return model.spec.runs_script and not parameter(model.config, "EXECUTION_ENV_PATH")


def _distributions(imports: Collection[str]) -> Iterator[str]:
    installed = metadata.packages_distributions() if imports else {}
    for module in sorted(imports):
        name = _DISTRIBUTIONS.get(module) or installed.get(module, [module])[0]
        try:
            yield f"{name}=={metadata.version(name).partition('+')[0]}"  # No index has a build such as +cpu.
        except metadata.PackageNotFoundError:
            yield name
