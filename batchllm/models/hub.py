"""`hf:` sources, through huggingface_hub's cache. What is cached needs no network."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from batchllm.errors import ModelError
from batchllm.inputs.remote import limit_hub_timeout
from batchllm.models import originals
from batchllm.models.gguf_files import part_names
from batchllm.models.originals import Role

_SOURCE = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:/(.+\.gguf))?(?::([\w.-]+))?")
_DEFAULT_QUANTIZATION = {"model": "Q4_K_M", "mmproj": "F16", "lora": "F16"}
# Draft models and importance matrices lie beside a model, often with its quantization's name.
_SIDECAR = r"(mtp|eagle3|dflash|dspark)-|imatrix"


@dataclass(frozen=True)
class HubSource:
    repository: str
    file: str | None
    quantization: str | None
    revision: str | None
    role: Role = field(default="model", repr=False)

    @classmethod
    def parse(cls, source: str, role: Role = "model") -> "HubSource":
        before, _, after = source.partition("@")
        revision, colon, quantization = after.partition(":")
        if not (match := _SOURCE.fullmatch(before + colon + quantization)):
            raise ModelError(
                f"{source} is not a hub source. Write hf:OWNER/REPO, hf:OWNER/REPO:Q4_K_M or "
                "hf:OWNER/REPO/FILE.gguf, each optionally with @REVISION."
            )
        return cls(match[1], match[2], match[3] and match[3].upper(), revision or None, role)

    @property
    def default(self) -> str:
        return _DEFAULT_QUANTIZATION[self.role]

    @property
    def branch(self) -> str:
        """What the manifest records a commit for."""
        return f"{self.repository}@{self.revision or 'main'}"


@contextmanager
def _asking_the_hub(source: HubSource) -> Iterator[None]:
    from huggingface_hub import errors

    limit_hub_timeout()
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{source.repository} is gated. Accept its terms on its page, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{source.repository} has no revision {source.revision}.") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(
            f"The hub has no repository {source.repository}. "
            "Check the name; for a private one, set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's HTTP library has a family of its own
        cause = (str(error) or type(error).__name__).strip().splitlines()[0][:200]
        raise ModelError(
            f"Cannot download {source.repository} ({cause}). Check the name and the disk space. "
            "For a node with no network, first run `batchllm pull JOB` on one that has."
        ) from error


def list_files(source: HubSource, commit: str | None) -> tuple[str, list[str]]:
    from huggingface_hub import HfApi

    with _asking_the_hub(source):
        info = HfApi().model_info(source.repository, revision=commit or source.revision, timeout=30)
    return str(info.sha), [sibling.rfilename for sibling in info.siblings or []]


def cached_files(source: HubSource, commit: str | None) -> tuple[str, list[str]] | None:
    """What another program may have downloaded."""
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, "models--" + source.repository.replace("/", "--"))
    commit = commit or source.revision or "main"
    if (reference := folder / "refs" / commit).is_file():
        commit = reference.read_text().strip()
    snapshot = folder / "snapshots" / commit
    names = [
        path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
    ]
    if not source.file and not source.quantization:
        # A lone cached file need not be the repository's only one, so it must be the default.
        default = _matching(replace(source, quantization=source.default), names)
        names = [n for n in names if not n.endswith(".gguf") or part_names(n)[0] in default]
    return (commit, names) if names else None


def download(source: HubSource, commit: str, names: list[str]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    with _asking_the_hub(source):
        return [Path(hf_hub_download(source.repository, name, revision=commit)) for name in names]


def snapshot(source: HubSource, commit: str, names: list[str]) -> Path:
    """The folder that has these files."""
    return download(source, commit, names)[0].parents[names[0].count("/")]


def files_to_convert(source: HubSource, names: list[str]) -> list[str]:
    """Empty if the source stands for a GGUF file."""
    if source.file or _matching(source, names):
        return []
    return originals.files_to_convert(names, source.role)


def gguf_files(source: HubSource, names: list[str]) -> list[str]:
    matches = _matching(source, names)
    if len(matches) == 1:
        return part_names(matches[0])
    available = matches or _candidates(source.role, names) or _first_parts(names)
    if not available:
        originals.refuse_another_role(source.repository, names, source.role)
        raise ModelError(f"{source.repository} has neither GGUF nor Transformers weights.")
    if source.role == "mmproj" and not source.file and not _candidates("mmproj", names):
        raise ModelError(
            f"{source.repository} has no projector (a file with mmproj in its name). "
            "To see images, use a vision model, or name its projector as `mmproj`."
        )
    asked = source.file or source.quantization or source.default
    raise ModelError(
        f"{source.repository} has {'several files' if matches else 'no file'} for {asked}. "
        f"Name one, as in hf:{source.repository}/{available[0]}. It has: {', '.join(available)}."
    )


def _first_parts(names: list[str]) -> list[str]:
    return sorted({part_names(name)[0] for name in names if name.endswith(".gguf")})


def may_be(role: Role, name: str) -> bool:
    """Whether a file's name allows that it is a model, a projector or an adapter."""
    name = name.lower()
    if role == "mmproj" or "mmproj" in name:
        return role == "mmproj" and "mmproj" in name
    return not re.match(_SIDECAR, name.rpartition("/")[2])


def _candidates(role: Role, names: list[str]) -> list[str]:
    found = [name for name in _first_parts(names) if may_be(role, name)]
    # Further on in a name, such a word may also describe the model itself.
    likeliest = [name for name in found if not re.search(_SIDECAR, name.rpartition("/")[2])]
    if role == "lora":
        likeliest = [name for name in found if re.search("lora|adapter", name, re.IGNORECASE)]
    return likeliest or found


def _matching(source: HubSource, names: list[str]) -> list[str]:
    if source.file:
        return [part_names(source.file)[0]] if source.file in names else []
    models = _candidates(source.role, names)
    if len(models) == 1 and not source.quantization:
        return models
    quantization = re.escape(source.quantization or source.default)
    pattern = rf"(^|[-._/]){quantization}(-\d{{5}}-of-\d{{5}})?\.gguf$"
    return [name for name in models if re.search(pattern, name, re.IGNORECASE)]
