"""From a source in the spec to a GGUF file on disk."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from batchllm.disk import read_note, write_note
from batchllm.errors import ModelError
from batchllm.layout import cache_folder
from batchllm.models import hub, ollama
from batchllm.models.cache import Note, content_digest, made_once, short_hash
from batchllm.models.gguf_files import checked_parts, part_names
from batchllm.records import ModelFiles

QUANTIZATIONS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_0", "Q5_1"),
    *("Q4_K_M", "Q4_K_S", "Q4_0", "Q4_1", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


class NotFetchedError(Exception):
    """The model would have to be downloaded or converted, and the caller only wanted to look."""


@dataclass
class Resolver:
    note: Note
    # Writes a GGUF file in another format. None forbids downloading and converting.
    quantize: Callable[[Path, Path, str], None] | None
    commits: dict[str, str] = field(default_factory=dict)  # by repository and revision
    refresh: bool = False  # ask the hub for the newest commit where none is recorded

    def files(self, source: str, mmproj: str | None, lora: str | None) -> ModelFiles:
        files = self._resolve(source, "model")
        return replace(
            files,
            mmproj=self._resolve(mmproj, "mmproj").path if mmproj else files.mmproj,
            lora=self._resolve(lora, "lora").path if lora else files.lora,
        )

    def _resolve(self, source: str, role: hub.Role) -> ModelFiles:
        if source.startswith("ollama:"):
            return ollama.find(source.removeprefix("ollama:"), role)
        path = self._from_hub(source, role) if source.startswith("hf:") else self._local(source)
        return ModelFiles(str(checked_parts(path)[0]))

    def _local(self, source: str) -> Path:
        path, quantization = Path(source), None
        folder, _, suffix = source.rpartition(":")
        if not path.exists() and os.path.isdir(folder):
            path, quantization = Path(folder), suffix.upper()
        if not path.is_dir():
            return path
        names = sorted(str(file.relative_to(path)) for file in [*path.glob("*"), *path.glob("*/*")])
        names = [name for name in names if hub.TO_CONVERT.fullmatch(name)]
        if not any(name.endswith(".safetensors") for name in names):
            ggufs = sorted({part_names(file.name)[0] for file in path.glob("*.gguf")})
            advice = f"Name a GGUF file in it: {', '.join(ggufs)}." if ggufs else "Check the path."
            raise ModelError(f"The folder {path} has no safetensors model. {advice}")
        contents = " ".join(f"{name} {content_digest(path / name, self.note)}" for name in names)
        return self._converted(f"local-{short_hash(contents)}", lambda: path, quantization)

    def _from_hub(self, text: str, role: hub.Role) -> Path:
        source = hub.HubSource.parse(text, role)
        commit = self.commits.get(source.branch)
        known = read_note(_record(source, commit))
        if known and not source.file and not hub.may_be(role, Path(known["path"]).name):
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
                return replace(self, refresh=False)._from_hub(text, role)
            if not (cached := hub.cached_files(source, commit)):
                raise
            found, names = cached

        if convertible := hub.files_to_convert(source, names):
            name = f"{source.repository.replace('/', '--')}-{found[:12]}"
            path = self._converted(
                name, lambda: self._snapshot(source, found, convertible), source.quantization
            )
        else:
            path = hub.download(source, found, hub.gguf_files(source, names))[0]
        self.commits[source.branch] = found
        with suppress(OSError):
            for asked in {commit, found}:
                write_note(_record(source, asked), {"commit": found, "path": str(path)})
        return path

    def _snapshot(self, source: hub.HubSource, commit: str, names: list[str]) -> Path:
        from batchllm.models.convert import describe

        # The small files show whether the weights are worth downloading.
        small = sorted((name for name in names if not name.endswith(".safetensors")), key=len)
        if "config.json" not in small:
            raise ModelError(f"{source.repository} has no config.json, so it cannot be converted.")
        folder = dict(zip(small, hub.download(source, commit, small), strict=True))["config.json"]
        describe(folder.parent, source.repository)
        self.note(f"Fetching {source.repository}.")
        hub.download(source, commit, names)
        return folder.parent

    def _converted(self, name: str, fetch: Callable[[], Path], quantization: str | None) -> Path:
        if quantization and quantization not in QUANTIZATIONS:
            raise ModelError(
                f"Unknown quantization {quantization}. Use one of {', '.join(QUANTIZATIONS)}."
            )
        full = cache_folder() / "converted" / f"{name}.gguf"
        path = full.with_name(f"{name}-{quantization}.gguf") if quantization else full
        if path.exists():
            return path
        if not (quantize := self.quantize):
            raise NotFetchedError

        def convert_into(target: Path) -> None:
            from batchllm.models.convert import convert

            folder = fetch()
            self.note(f"Converting to GGUF, once: {full}")
            convert(folder, target)

        made_once(full, convert_into)
        if quantization:
            made_once(path, lambda target: quantize(full, target, quantization))
        return path


def _record(source: hub.HubSource, commit: str | None) -> Path:
    """Remembers what a source came to, so that the next run needs no network."""
    role = "" if source.role == "model" or source.file else f" {source.role}"
    return cache_folder() / "sources" / f"{short_hash(f'{source} {commit}{role}')}.json"
