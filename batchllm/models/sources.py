"""From a source in the spec to a GGUF file on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from batchllm.disk import read_note, write_note
from batchllm.errors import ModelError
from batchllm.layout import cache_folder
from batchllm.models import hub, ollama, originals
from batchllm.models.cache import Note, content_digest, made_once, short_hash
from batchllm.models.gguf_files import checked_parts, model_digest, part_names
from batchllm.models.originals import Original, Role
from batchllm.records import ModelFiles

QUANTIZATIONS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q5_1"),
    *("Q4_K_M", "Q4_K_S", "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
# llama.cpp quantizes only models. For the rest, there is what its converter can write.
_CONVERTER_FORMATS = ("F32", "F16", "BF16", "Q8_0")
_DEFAULT_FORMAT = {"mmproj": "F16", "lora": "F32"}


class NotFetchedError(Exception):
    """The model would have to be downloaded or converted, and the caller only wanted to look."""


@dataclass(frozen=True)
class _Base:
    """The job's model, for which an adapter is converted."""

    source: str
    path: Path


@dataclass
class Resolver:
    note: Note
    # Writes a GGUF file in another format. None forbids downloading and converting.
    quantize: Callable[[Path, Path, str], None] | None
    commits: dict[str, str] = field(default_factory=dict)  # by repository and revision
    refresh: bool = False  # ask the hub for the newest commit where none is recorded

    def files(
        self, source: str, mmproj: str | None, lora: str | None, images: bool = False
    ) -> ModelFiles:
        files = self._resolve(source, "model")
        if images and not mmproj:
            mmproj = _own_projector(source)
        base = _Base(source, Path(files.path))
        return replace(
            files,
            mmproj=self._resolve(mmproj, "mmproj").path if mmproj else files.mmproj,
            lora=self._resolve(lora, "lora", base).path if lora else files.lora,
        )

    def _resolve(self, source: str, role: Role, base: _Base | None = None) -> ModelFiles:
        if source.startswith("ollama:"):
            return ollama.find(source.removeprefix("ollama:"), role)
        find = self._from_hub if source.startswith("hf:") else self._local
        return ModelFiles(str(checked_parts(find(source, role, base))[0]))

    def _local(self, source: str, role: Role, base: _Base | None) -> Path:
        path, quantization = _split_local(source)
        if not path.is_dir():
            return path
        files = [file for file in [*path.glob("*"), *path.glob("*/*")] if file.is_file()]
        present = [file.relative_to(path).as_posix() for file in files]
        if not (names := originals.files_to_convert(present, role)):
            originals.refuse_another_role(str(path), present, role)
            ggufs = sorted({part_names(file.name)[0] for file in path.glob("*.gguf")})
            advice = f"Name a GGUF file in it: {', '.join(ggufs)}." if ggufs else "Check the path."
            what = "PEFT adapter" if role == "lora" else "safetensors model"
            raise ModelError(f"The folder {path} has no {what}. {advice}")
        counted = (name for name in names if name != "README.md")
        contents = " ".join(f"{name} {content_digest(path / name, self.note)}" for name in counted)
        original = Original(str(path), role, names, lambda _: path)
        return self._converted(f"local-{short_hash(contents)}", original, quantization, base)

    def _from_hub(self, text: str, role: Role, base: _Base | None) -> Path:
        source = hub.HubSource.parse(text, role)
        commit = self.commits.get(source.branch)
        known = read_note(_record(source, commit))
        for_base = self._key(base)
        if for_base:
            known = read_note(_record(source, commit, for_base)) or known
        if known and not source.file and not _may_be(role, Path(known["path"])):
            known = None
        if known and Path(known["path"]).exists() and (commit or not self.refresh):
            self.commits[source.branch] = known["commit"]
            return Path(known["path"])
        if not self.quantize:
            raise NotFetchedError
        try:
            found, names = hub.list_files(source, commit)
        except ModelError:
            if known and Path(known["path"]).exists():
                return replace(self, refresh=False)._from_hub(text, role, base)
            if not (cached := hub.cached_files(source, commit)):
                raise
            found, names = cached

        if convertible := hub.files_to_convert(source, names):
            name = f"{source.repository.replace('/', '--')}-{found[:12]}"
            original = Original(
                source.repository, role, convertible, partial(hub.snapshot, source, found)
            )
            path = self._converted(name, original, source.quantization, base)
        else:
            path = hub.download(source, found, hub.gguf_files(source, names))[0]
            for_base = ""
        self.commits[source.branch] = found
        with suppress(OSError):
            for asked in {commit, found}:
                write_note(_record(source, asked, for_base), {"commit": found, "path": str(path)})
        return path

    def _key(self, base: _Base | None) -> str:
        return f"-{model_digest(base.path, self.note)[:12]}" if base else ""

    def _converted(
        self, name: str, original: Original, quantization: str | None, base: _Base | None
    ) -> Path:
        role, kind = original.role, None
        allowed = QUANTIZATIONS if role == "model" else _CONVERTER_FORMATS
        if quantization and quantization not in allowed:
            raise ModelError(
                f"Unknown quantization {quantization} for {original}. "
                f"Use one of {', '.join(allowed)}."
            )
        if role != "model":
            kind, quantization = (quantization or _DEFAULT_FORMAT[role]).lower(), None
            name = f"{name}-{role}{self._key(base)}-{kind}"
        full = _converted_folder() / f"{name}.gguf"
        path = full.with_name(f"{name}-{quantization}.gguf") if quantization else full
        if path.exists():
            return path
        if not (quantize := self.quantize):
            raise NotFetchedError

        def convert_into(target: Path) -> None:
            from batchllm.models.conversion import convert

            self.note(f"Converting {original} to GGUF, once: {full}")
            base_config = partial(self._base_config, base, original) if base else None
            convert(original, target, full.with_suffix(".log"), self.note, kind, base_config)

        made_once(full, convert_into)
        if quantization:
            made_once(path, lambda target: quantize(full, target, quantization))
        return path

    def _base_config(self, base: _Base, adapter: Original) -> Path:
        """The config.json of the job's model. A GGUF file has none, so then the adapter's word."""
        if base.path.parent == _converted_folder() and not base.source.endswith(".gguf"):
            if not base.source.startswith("hf:"):
                return _split_local(base.source)[0] / "config.json"
            source = hub.HubSource.parse(base.source)
            return hub.download(source, self.commits[source.branch], ["config.json"])[0]
        config = originals.read_json(adapter.without_weights() / "adapter_config.json")
        named = str(config.get("base_model_name_or_path"))
        if (local := Path(named, "config.json")).is_file():
            return local
        try:
            source = hub.HubSource.parse(f"hf:{named}")
            return hub.download(source, config.get("revision") or "main", ["config.json"])[0]
        except ModelError as error:
            raise ModelError(
                f"Converting {adapter} needs the config.json of its base model, {named}, which "
                "cannot be fetched. As `source`, name that model's folder or hub repository."
            ) from error


def _converted_folder() -> Path:
    return cache_folder() / "converted"


def _may_be(role: Role, path: Path) -> bool:
    return path.parent == _converted_folder() or hub.may_be(role, path.name)


def _split_local(source: str) -> tuple[Path, str | None]:
    """The path, and the quantization that may follow a folder."""
    folder, _, suffix = source.rpartition(":")
    if not os.path.exists(source) and os.path.isdir(folder):
        return Path(folder), suffix.upper()
    return Path(source), None


def _own_projector(source: str) -> str | None:
    """The model's repository or folder, without the choice of a file or a quantization."""
    if source.startswith("hf:"):
        model = hub.HubSource.parse(source)
        return f"hf:{model.repository}" + (f"@{model.revision}" if model.revision else "")
    path = _split_local(source)[0]
    return str(path) if path.is_dir() else None


def _record(source: hub.HubSource, commit: str | None, for_base: str = "") -> Path:
    """Remembers what a source came to, so that the next run needs no network."""
    role = "" if source.role == "model" or source.file else f" {source.role}{for_base}"
    return cache_folder() / "sources" / f"{short_hash(f'{source} {commit}{role}')}.json"
