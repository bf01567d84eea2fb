"""The layout of any model, as llama.cpp's own converter finds it.

The converter gets markers in place of the quantized weights, and the true values of all else. Our
blocks then go where the markers went. A trial on one block of each kind tells beforehand which
weights it moves whole.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Iterable, Iterator, NamedTuple

import gguf
import torch
from torch import Tensor

from .._checkpoint import Checkpoint, block_of, save_shards
from .._files import PathName, check_room
from .._source import Source
from .layout import Entry, Layout, bytes_in, kind_of
from .markers import LEAST_MARKER, Markers, can_mark
from .vocabulary import END_ROLES, Vocabulary

_SCRIPT = "convert_hf_to_gguf.py"
SCRATCH_BYTES = {"bf16": 4, "f32": 8}  # for each weight: at most, going in and coming out
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OURS = (
    "general.architecture",
    "general.file_type",
    "general.quantization_version",
    *(f"tokenizer.ggml.{role}_token_id" for role in END_ROLES),
)


def find_converter(given: PathName | None, reason: str) -> tuple[str, ...]:
    """The command that runs it."""
    named = given or os.environ.get("LLAMA_CPP_CONVERTER")
    found = named or shutil.which("llama-convert-hf-to-gguf") or shutil.which(_SCRIPT)
    path = Path(found or "", _SCRIPT if os.path.isdir(found or "") else "")
    if not path.is_file():
        where = f", which is not at {named}" if named else ""
        raise ValueError(
            f"{reason}, so it needs llama.cpp's converter{where}. "
            "Run `git clone --depth 1 https://github.com/ggml-org/llama.cpp`, and name that folder "
            "in $LLAMA_CPP_CONVERTER, with --converter, or as Gguf(converter=...)"
        )
    return *[sys.executable] * (path.suffix == ".py"), str(path.resolve())


class Placing(NamedTuple):
    """What the trial found."""

    runs: dict[str, int]  # for each weight that can hold blocks, how many neighbours stay together
    joined: list[list[str]]  # the weights that share a tensor, and so a type


_trials: dict[Any, Placing] = {}


class Converter:
    def __init__(self, command: tuple[str, ...], source: Source, vocabulary: Vocabulary) -> None:
        self.command, self.source, self.vocabulary = command, source, vocabulary
        self.checkpoint = Checkpoint(source)

    def placing(self) -> Placing:
        """It needs no values, and is found once for each config."""
        key = self.command, self.checkpoint.plain.config.to_json_string(), self.vocabulary.source
        if key not in _trials:
            with TemporaryDirectory(prefix="fakequant-") as folder:
                _trials[key] = self._trial(Path(folder))
        return _trials[key]

    def layout(self, marked: list[str], scratch: Path) -> Layout:
        source = self.source
        markers = Markers({key: source.layers[key] for key in marked if key not in self.ties})

        def true_values(name: str) -> Tensor:
            if name in source.floats:
                return source.tensor(name)
            layer = source.layer(name)
            return layer.from_rows(layer.evaluated()).cpu()

        others = (
            true_values(name) for name in (*source.floats, *source.quantized) if name not in marked
        )
        is_narrow = all(each.dim() < 2 or each.equal(each.bfloat16().to(each)) for each in others)
        kind = "bf16" if is_narrow else "f32"
        reader = self._convert(self.checkpoint.blocks.values(), markers, true_values, kind, scratch)
        entries = []
        for entry, values in _entries(reader, markers):
            if (
                not entry.parts
                and values.numel()
                and LEAST_MARKER <= values.abs().max() < torch.inf
            ):
                raise ValueError(f"the converter computes {entry.name} from a quantized weight")
            kinds = {kind_of(source, part.key) for part in entry.parts}
            entries.append(entry._replace(kind=kinds.pop(), read=None) if kinds else entry)
        if lost := markers.layers.keys() - self._whole(entries, markers).keys():
            raise ValueError(f"the converter leaves out a part of {min(lost)}")
        architecture = reader.fields["general.architecture"].contents()
        return Layout(architecture, partial(self._write_settings, reader), entries)

    @property
    def ties(self) -> dict[str, str]:
        return dict(self.checkpoint.ties)

    def _trial(self, scratch: Path) -> Placing:
        layers, shapes = self.source.layers, self.checkpoint.plain.state_dict()
        first_like: dict[Any, str] = {}
        stands_for = {}
        for block, names in self.checkpoint.blocks.items():
            inside = frozenset((name.removeprefix(block), shapes[name].shape) for name in names)
            family = block.rstrip(".0123456789")
            stands_for[block] = first_like.setdefault((family, inside), block)
        chosen = [self.checkpoint.blocks[block] for block in first_like.values()]
        markable = [name for names in chosen for name in names if name in layers]
        markers = Markers({key: layers[key] for key in markable if can_mark(layers[key])})

        def ones(name: str) -> Tensor:
            return torch.ones(shapes[name].shape, dtype=torch.bfloat16, device="cpu")

        reader = self._convert(chosen, markers, ones, "bf16", scratch)
        # A tensor that the converter widens is one that llama.cpp needs in floats.
        entries = [entry for entry, _ in _entries(reader, markers) if entry.kind == "BF16"]
        runs = self._whole(entries, markers)
        placing = Placing({}, [])
        for block, other in stands_for.items():
            own = {key: block + key.removeprefix(other) for key in runs if block_of(key) == other}
            placing.runs.update({own[key]: runs[key] for key in own})
            sets = ([own[p.key] for p in entry.parts if p.key in own] for entry in entries)
            placing.joined.extend(each for each in sets if len(each) > 1)
        placing.runs.update({k: placing.runs[v] for k, v in self.ties.items() if v in placing.runs})
        return placing

    def _whole(self, entries: list[Entry], markers: Markers) -> dict[str, int]:
        """The shortest run of each weight that is all there, but for rows of unused tokens."""
        found: dict[str, list[tuple[int, Any]]] = {}
        for entry in entries:
            for part in entry.parts:
                found.setdefault(part.key, []).append((entry.run, part.runs))
        whole = {}
        for key, uses in found.items():
            run, (rows, width) = min(run for run, _ in uses), markers.layers[key].rows().shape
            used = torch.zeros(rows * width // run, dtype=torch.bool, device="cpu")
            for length, runs in uses:
                used.view(-1, length // run)[runs] = True
            if rows == self.vocabulary.size:
                rows = min(rows, self.vocabulary.tokenizer.get_vocab_size(with_added_tokens=False))
            if used[: rows * width // run].all():
                whole[key] = run
        return whole

    def _convert(
        self,
        blocks: Iterable[list[str]],
        markers: Markers,
        values: Callable[[str], Tensor],
        kind: str,
        scratch: Path,
    ) -> gguf.GGUFReader:
        def tensor(name: str) -> Tensor:
            found = markers.weight(name) if name in markers.layers else values(name)
            # The converter would add to a norm in its own type.
            return found.float() if found.dtype == torch.float16 else found

        blocks, shapes = list(blocks), self.checkpoint.plain.state_dict()
        count = sum(shapes[name].numel() for names in blocks for name in names)
        check_room(scratch, count * SCRATCH_BYTES[kind])
        folder, output = scratch / "model", scratch / "converted"
        self.checkpoint.save_settings(folder, self.vocabulary.source)
        _make_plain(folder, self.vocabulary.is_replaced())
        renamed = (
            self.checkpoint.renamed({name: tensor(name) for name in each}) for each in blocks
        )
        save_shards(folder, renamed, most_bytes=0)
        # llama.cpp goes by the name to strip the spaces after special tokens, as some models do.
        strips = any(each["rstrip"] for each in self.vocabulary.description["added_tokens"])
        name = self.source.model.config.model_type if strips else "model"
        flags = "--outfile", str(output), "--outtype", kind, "--model-name", name
        result = subprocess.run(
            [*self.command, str(folder), *flags],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )
        if result.returncode != 0:
            last = "\n".join(result.stderr.splitlines()[-4:])
            raise ValueError(f"llama.cpp's converter failed, after this:\n{last}")
        shutil.rmtree(folder)
        return gguf.GGUFReader(output)

    def _write_settings(self, reader: gguf.GGUFReader, writer: gguf.GGUFWriter) -> None:
        for name, field in reader.fields.items():
            if not name.startswith("GGUF.") and name not in _OURS:
                writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
        self.vocabulary.write_ends(writer)


def _make_plain(folder: Path, hides_type: bool) -> None:
    """The converter would run any code that `auto_map` names. It also looks for some settings
    only where older versions of transformers had them. With no type of model to go by, transformers
    leaves the tokenizer as it is."""
    for path in filter(Path.exists, (folder / "config.json", folder / "tokenizer_config.json")):
        settings = json.loads(path.read_bytes())
        settings.pop("auto_map", None)
        if hides_type:
            settings.pop("model_type", None)
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        for name in ("original_max_position_embeddings", "partial_rotary_factor"):
            if name in (rope := settings.get("rope_parameters") or {}):
                settings[name] = rope[name]
        if "n_positions" in settings:
            settings.setdefault("n_ctx", settings["n_positions"])
        path.write_text(json.dumps(settings))


def _entries(reader: gguf.GGUFReader, markers: Markers) -> Iterator[tuple[Entry, Tensor]]:
    for tensor in reader.tensors:
        read = partial(bytes_in, Path(reader.data.filename), tensor)
        shape, kind = tuple(map(int, tensor.shape[::-1])), tensor.tensor_type.name
        entry, values = Entry(tensor.name, shape, kind, read=read), torch.empty(0, device="cpu")
        if kind in _FLOATS:
            values = torch.from_numpy(read()).view(_FLOATS[kind]).view(shape)
            run, parts = markers.find(values) or (0, ())
            entry = entry._replace(run=run, parts=parts)
        yield entry, values
