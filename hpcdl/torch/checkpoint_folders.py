"""Checkpoints with DTensors, of which each rank writes its part by torch.distributed.checkpoint.

Such a checkpoint is a folder. Its index holds the rest of the state, and names the subfolder with
the tensors. A save writes a new subfolder, and takes effect as it replaces the index.
"""

from __future__ import annotations

import copy
import importlib
import secrets
import shutil
import sys
import warnings
import zlib
from pathlib import Path
from typing import Any, BinaryIO, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from hpcdl.runtime.ops.agreement import own_rank
from hpcdl.runtime.training import checkpoints
from hpcdl.torch.state_dicts import find_each

FORMAT_VERSION = 1
_VERSION_KEY = "hpcdl_checkpoint_folder"
INDEX, _TENSORS = "index.pt", "tensors-"
_SAMPLE = 8  # values

Layout = dict[str, Any]
"""How a DTensor lay on its mesh, in plain values."""


def is_needed(state: Any, path: Path) -> bool:
    return (
        any(map(_is_dtensor, find_each(state, Tensor))) or path.is_dir() or find(path) is not None
    )


def find(path: Path) -> Path | None:
    """A kill may leave the first folder under its draft's name, after the file has gone."""
    folder = path if path.exists() else _draft_of(path)
    return folder if (folder / INDEX).is_file() else None


def save(dump: Callable[[Any, BinaryIO], None], state: Any, path: Path) -> None:
    path, tensors = path.resolve(), {}

    def take_out(key: str, tensor: Tensor) -> Tensor:
        if not _is_dtensor(tensor):
            return tensor
        tensors[key] = tensor.detach()
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    rest = _replace_tensors(state, take_out)
    chosen = checkpoints.on_rank_0(lambda: _new_subfolder(path), path)
    subfolder = _write_tensors(tensors, chosen) if _has_world() else None

    def commit() -> None:
        if subfolder is not None:
            _check_complete(subfolder)
        layouts = {key: _layout_of(key, each) for key, each in tensors.items()}
        index = {"state": rest, "subfolder": chosen.name, "layouts": layouts}
        checkpoints.write(dump, {_VERSION_KEY: FORMAT_VERSION, **index}, chosen.parent / INDEX)
        if chosen.parent != path:
            if path.is_file():
                path.unlink()
            chosen.parent.rename(path)
        _remove_subfolders(path, but=chosen.name)

    checkpoints.on_rank_0(commit, path)


def load(index: Any, folder: Path, mesh: Any, whole: bool) -> Any:
    if not isinstance(index, dict) or index.get(_VERSION_KEY) != FORMAT_VERSION:
        raise ValueError(f"{folder} is not a checkpoint of format {FORMAT_VERSION}")
    layouts, tensors = index["layouts"], {}
    whole, meshes = whole or not _has_world(), _Meshes(mesh)

    def make_room(key: str, blank: Tensor) -> Tensor:
        if key not in layouts:
            return blank
        if whole:
            tensors[key] = torch.empty_like(blank, device="cpu")
        else:
            tensors[key] = _empty_dtensor(blank, layouts[key], meshes.get(key, layouts[key]))
        return tensors[key]

    state = _replace_tensors(index["state"], make_room)
    if tensors:
        _run("load", tensors, folder / index["subfolder"], no_dist=whole)
    return state


def _is_dtensor(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _has_world() -> bool:
    return dist.is_available() and dist.is_initialized()


def _draft_of(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.next")


def _replace_tensors(value: Any, replacement: Callable[[str, Tensor], Tensor], at: str = "") -> Any:
    """The key is the way to the tensor, as in `model/layer.weight`."""
    if isinstance(value, Tensor):
        return replacement(at[1:], value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, each in value.items():
            name = key.replace("/", "//") if isinstance(key, str) else f"[{key}]"
            result[key] = _replace_tensors(each, replacement, f"{at}/{name}")
        return result
    if type(value) in (list, tuple):
        return type(value)(_replace_tensors(dict(enumerate(value)), replacement, at).values())
    return value


def _new_subfolder(path: Path) -> Path:
    folder, existing = _draft_of(path), find(path)
    if existing == folder:
        folder.rename(path)
    elif existing is None and path.is_dir() and any(path.iterdir()):
        raise ValueError(f"{path} is a folder that holds something other than a checkpoint")
    shutil.rmtree(folder, ignore_errors=True)
    if existing is None:
        folder.mkdir(parents=True)
        if path.exists():  # as private as what it replaces
            mode = path.stat().st_mode & 0o777
            folder.chmod(mode | (mode & 0o444) >> 2)
    return (folder if existing is None else path) / f"{_TENSORS}{secrets.token_hex(4)}"


def _write_tensors(tensors: dict[str, Tensor], chosen: Path | None) -> Path | None:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (chosen, zlib.crc32(ascii(sorted(tensors)).encode())))
    for rank in (rank for rank, (_, keys) in enumerate(everyone) if keys != everyone[0][1]):
        raise ValueError(f"rank {rank}'s state has other DTensors than rank 0's, or has none")
    if not tensors:
        return None
    subfolder: Path = everyone[0][0]
    samples: Any = [None] * dist.get_world_size() if own_rank() == 0 else None
    dist.gather_object(_samples_of(tensors), samples)
    checkpoints.on_rank_0(lambda: _refuse_unless_replicas(samples), subfolder)
    _run("save", tensors, subfolder)
    return subfolder


def _samples_of(tensors: dict[str, Any]) -> dict[tuple[str, str], Tensor]:
    """Of those on a mesh that leaves ranks out, by key and by this rank's place in that mesh."""
    return {
        (key, str(each.device_mesh.get_coordinate())): each.to_local()
        .flatten()[:_SAMPLE]
        .double()
        .cpu()
        for key, each in tensors.items()
        if each.device_mesh.size() < dist.get_world_size() and each.to_local().numel()
    }


def _refuse_unless_replicas(samples: list[dict[tuple[str, str], Tensor]]) -> None:
    """Of several meshes' tensors under one key, torch would keep a part from each."""
    first: dict[tuple[str, str], Tensor] = {}
    for rank, own in enumerate(samples):
        for place, values in own.items():
            known = first.setdefault(place, values)
            # Replicas may differ by rounding.
            if known.shape != values.shape or (known - values).norm() > 0.1 * known.norm():
                raise ValueError(
                    f"rank {rank} has another tensor under the key {place[0]} than a lower rank, "
                    "as a pipeline's stages do; save those with torch.distributed.checkpoint"
                )


def _run(action: str, tensors: dict[str, Tensor], subfolder: Path, **options: Any) -> None:
    library = importlib.import_module("torch.distributed.checkpoint")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is .*unavailable")
            getattr(library, action)(tensors, checkpoint_id=subfolder, **options)
    except library.CheckpointException as error:  # which is no Exception
        rank, (cause, _) = min(error.failures.items())
        if action == "save" and own_rank() == 0:
            shutil.rmtree(subfolder, ignore_errors=True)
        raise OSError(f"rank {rank} cannot {action} its part of {subfolder}: {cause!r}") from None


def _check_complete(subfolder: Path) -> None:
    library = importlib.import_module("torch.distributed.checkpoint")
    places = library.FileSystemReader(subfolder).read_metadata().storage_data.values()
    for name in {each.relative_path for each in places}:
        if not (subfolder / name).exists():
            raise OSError(f"rank 0 cannot see {subfolder / name}; all nodes need to share the path")


def _remove_subfolders(folder: Path, but: str) -> None:
    for each in folder.glob(f"{_TENSORS}*"):
        if each.name != but:
            shutil.rmtree(each, ignore_errors=True)


def _layout_of(key: str, tensor: Any) -> Layout:
    def described(placement: Any) -> tuple[int, int] | None:
        if placement.is_partial():
            raise ValueError(f"{key} is a partial DTensor; redistribute it first")
        if placement.is_replicate():
            return None
        return placement.dim, int(getattr(placement, "split_factor", 0))

    mesh = tensor.device_mesh
    return {
        "device": mesh.device_type,
        "dimensions": mesh.mesh_dim_names,
        "is_world": mesh.ndim == 1 and mesh.size() == dist.get_world_size(),
        "placements": list(map(described, tensor.placements)),
    }


def _empty_dtensor(blank: Tensor, layout: Layout, mesh: Any) -> Tensor:
    library = importlib.import_module("torch.distributed.tensor")

    def placement(described: tuple[int, int] | None) -> Any:
        if described is None:
            return library.Replicate()
        dimension, factor = described
        strided = library.placement_types._StridedShard
        return strided(dimension, split_factor=factor) if factor else library.Shard(dimension)

    placements = list(map(placement, layout["placements"]))
    empty: Tensor = library.empty(
        blank.shape, dtype=blank.dtype, device_mesh=mesh, placements=placements
    )
    return empty


class _Meshes:
    """The mesh in this job that stands for one in the checkpoint."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._worlds: dict[object, Any] = {}

    def get(self, key: str, layout: Layout) -> Any:
        given, names, count = self._given, layout["dimensions"], len(layout["placements"])
        if given is None and layout["is_world"]:
            if (kind := (layout["device"], names)) not in self._worlds:
                library = importlib.import_module("torch.distributed.device_mesh")
                shape = (dist.get_world_size(),)
                self._worlds[kind] = library.init_device_mesh(kind[0], shape, mesh_dim_names=names)
            return self._worlds[kind]
        if given is not None and names and set(names) <= set(given.mesh_dim_names or ()):
            return given[names]
        if given is not None and given.ndim == count:
            return given
        raise ValueError(
            f"{key} was sharded over a mesh with the dimensions {names or count}; give "
            "load_checkpoint this job's as mesh=, or ask for ordinary tensors with whole=True"
        )
