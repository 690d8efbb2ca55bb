"""A checkpoint's tensors as its index settles them. Needs neither torch nor vLLM."""

from dataclasses import dataclass, field
from pathlib import Path

from sparkserve.weights.headers import CheckpointError, TensorInfo, read_header, read_index, shards_of


@dataclass
class Files:
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    settled: dict[str, Path] = field(default_factory=dict)
    """The tensors that several shards hold, each with the shard that the index chooses."""
    unsettled: list[str] = field(default_factory=list)
    """The same, where the index chooses none of them."""
    damaged: list[str] = field(default_factory=list)
    is_part: bool = False
    """Whether shards are absent that hold none of the wanted tensors."""


def read_files(folder: Path, prefix: str = "") -> Files:
    """Read the headers of the tensors whose names begin with `prefix`. Other shards may be absent."""
    try:
        index = read_index(folder) or {}
    except CheckpointError as problem:
        return Files(damaged=[str(problem)])
    needed = shards_of(index, prefix)
    files, repeated = Files(), set()
    for shard in shards_of(index) or sorted(path.name for path in folder.glob("*.safetensors")):
        if index and shard not in needed and not (folder / shard).exists():
            files.is_part = True
            continue
        try:
            header = read_header(folder / shard)
        except CheckpointError as problem:
            files.damaged.append(str(problem))
            continue
        for name, tensor in header.items():
            if not name.startswith(prefix):
                continue
            if name in files.tensors:
                repeated.add(name)
            if name not in files.tensors or index.get(name) == shard:
                files.tensors[name] = tensor
    for name in sorted(repeated):
        if name in index and files.tensors[name].path == folder / index[name]:
            files.settled[name] = files.tensors[name].path
        else:
            files.unsettled.append(name)
    return files
