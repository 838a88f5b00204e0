"""Initialising a drafter's weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwood.backends.torch.linear import to_torch
from draftwood.loading.options import LoadOptions
from draftwood.loading.source import ModelSource
from draftwood.models.tensors import open_weights
from draftwood.weights.source import Shapes

CORRECTION_TABLE = "embed_proj.2.weight"
_TABLE_SCALE = 0.3  # the correction table's initial standard deviation
_LOGIT_GAIN = 0.4  # keeps an untrained drafter's distribution flat
_SAMPLED_ROWS = 16384  # of an embedding or head, which are enough for its statistics


@dataclass(frozen=True)
class TargetTables:
    """What a drafter borrows from its target. None of it is trained."""

    embedding: Tensor
    head: Tensor
    norm: Tensor  # the final norm's weight

    @classmethod
    def read(cls, source: ModelSource, device: torch.device) -> "TargetTables":
        if source.config.wrapped:  # only the loaded model knows its tensors' names
            embedding, head, hidden = source.load(LoadOptions(device=str(device))).training_tensors()
            return cls(embedding, head, torch.full((source.config.hidden_size,), float(rms(hidden))))
        weights = open_weights(source.files, source.config)
        embedding = to_torch(weights.read_weight("model.embed_tokens.weight")).to(device)
        head = (
            to_torch(weights.read_weight("lm_head.weight")).to(device)
            if "lm_head.weight" in weights.shapes
            else embedding
        )
        norm = to_torch(weights.read_weight("model.norm.weight")).to(device)
        norm = norm.view(-1, source.config.hidden_size).mean(0)  # with hyper-connections, each stream has one
        return cls(embedding, head, norm + source.config.layers[-1].norm_offset)


def rms(tensor: Tensor) -> Tensor:
    return tensor.float().square().mean().sqrt().cpu()


def weight_scales(
    shapes: Shapes, tables: TargetTables, feature_rms: Tensor, outputs: tuple[float, float]
) -> dict[str, Tensor]:
    """Each tensor's standard deviation at initialisation. The optimiser scales its steps by these too.

    `outputs` are the wanted RMS of attention's output and of the MLP's. The feature columns differ a hundredfold in
    size, so the matrix that reads them has a scale per column.
    """
    embedding, norm = rms(tables.embedding[:_SAMPLED_ROWS]), rms(tables.norm)
    gains = {
        "fc.weight": 1 / feature_rms,
        "o_proj.weight": torch.tensor(outputs[0]),
        "down_proj.weight": torch.tensor(outputs[1]),
        "weight_ih_l0": 1 / embedding,
        "embed_proj.0.weight": 1 / norm.clamp(min=1),
    }
    scales = {"norm.weight": norm * _LOGIT_GAIN, CORRECTION_TABLE: torch.tensor(_TABLE_SCALE)}
    for name, shape in shapes.items():
        gain = next((gain for end, gain in gains.items() if name.endswith(end)), torch.tensor(1.0))
        scales.setdefault(name, gain * (shape[1] ** -0.5 if len(shape) == 2 else 1))
    return {name: scales[name] for name in shapes}


def initial_tensors(shapes: Shapes, scales: Mapping[str, Tensor], tables: TargetTables, seed: int) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.randn(shape, generator=random) * scales[name] if len(shape) == 2 else torch.ones(shape)
        for name, shape in shapes.items()
    }
    tensors["norm.weight"] = tables.norm.float().cpu() * _LOGIT_GAIN
    if CORRECTION_TABLE in shapes:
        # With rows like the head's, a token that training never saw is corrected like similar tokens.
        components = _principal_components(tables.head, shapes[CORRECTION_TABLE][1])
        tensors[CORRECTION_TABLE][:, : components.shape[1]] = components * (_TABLE_SCALE / 2 / rms(components))
    return tensors


def _principal_components(table: Tensor, count: int) -> Tensor:
    sample = table[:: max(1, len(table) // _SAMPLED_ROWS)].float()
    centre = sample.mean(0)
    directions = torch.linalg.eigh((sample - centre).T @ (sample - centre)).eigenvectors[:, -count:]
    return torch.cat([(rows.float() - centre) @ directions for rows in table.split(_SAMPLED_ROWS)]).cpu()
