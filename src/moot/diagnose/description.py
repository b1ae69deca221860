"""A model is described from its meta load, which reads the checkpoint's headers and no weight."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

from moot.core.config import PAGE_TOKENS
from moot.loading.meta import MetaWeight
from moot.loading.source import ModelSource
from moot.memory.planner import MemoryPlan
from moot.quant.policy import WeightRole

_PARTS = {
    WeightRole.EMBEDDING: "embedding",
    WeightRole.TABLE: "table in host memory",
    WeightRole.ATTENTION: "attention",
    WeightRole.ROUTER: "router",
    WeightRole.MLP: "MLP",
    WeightRole.HEAD: "head",
    None: "norms and biases",
}
_MTP = "MTP head"


@dataclass(frozen=True)
class WeightGroup:
    """Sums up the weights of one part of the model that share an encoding."""

    part: str
    layers: list[int]
    encoding: str
    bits_per_weight: float
    bytes: int


@dataclass(frozen=True)
class ModelDescription:
    architecture: str
    layers: dict[str, int]
    """It counts the layers of each kind."""
    experts: int
    experts_per_token: int
    parameters: int
    active_parameters: int
    vocab_size: int
    max_positions: int
    mtp_head: bool
    stored_bytes: int
    weight_bytes: int
    table_bytes: int
    """Tables take this much host memory, beside `weight_bytes`."""
    tower_bytes: int
    """A vision tower's weights take this much, beside `weight_bytes`."""
    why_no_images: str | None
    bits_per_weight: float
    formats: list[WeightGroup]


def describe(source: ModelSource) -> ModelDescription:
    model = source.meta_model
    groups: dict[tuple[str, str], list[MetaWeight]] = defaultdict(list)
    for weight in source.meta_weights:
        groups[_part(source, weight), str(weight.encoding)].append(weight)
    parameters = sum(map(_count, _main_weights(source)))
    in_tables = sum(_count(weight) for weight in source.meta_weights if weight.use is WeightRole.TABLE)
    routed = sum(map(_count, filter(_is_routed, _main_weights(source))))
    return ModelDescription(
        source.config.items("architectures", str)[0],
        dict(Counter(spec.kind for spec in model.cache_specs)),
        model.num_experts,
        model.experts_per_token,
        parameters=parameters,
        active_parameters=round(parameters - in_tables - routed * (1 - _chosen_share(source))),
        vocab_size=model.vocab_size,
        max_positions=model.max_positions,
        mtp_head=model.mtp_head is not None,
        stored_bytes=source.stored_bytes,
        weight_bytes=source.weight_bytes,
        table_bytes=source.table_bytes,
        tower_bytes=source.tower.nbytes,
        why_no_images=None if source.tower.found else str(source.tower.fault or source.tower.why_missing),
        bits_per_weight=8 * source.weight_bytes / (sum(map(_count, source.meta_weights)) - in_tables),
        formats=sorted(
            (_format(*key, weights) for key, weights in groups.items()), key=lambda each: -each.bytes
        ),
    )


def token_bytes(whole: ModelSource, rank: ModelSource) -> tuple[float, int]:
    """Return the bytes of weights that a rank reads to decode a token: of routed experts, and of the rest."""
    tied = all(weight.use is not WeightRole.HEAD for weight in rank.meta_weights)
    unread = {WeightRole.TABLE} if tied else {WeightRole.TABLE, WeightRole.EMBEDDING}
    read = [weight for weight in _main_weights(rank) if weight.use not in unread]
    routed = sum(weight.nbytes for weight in read if _is_routed(weight))
    return routed * _chosen_share(whole), sum(weight.nbytes for weight in read) - routed


def token_weights(whole: ModelSource, rank: ModelSource) -> tuple[float, int]:
    """Return how many weights a rank multiplies a prompt's token by: of routed experts, and of the rest.

    Few such tokens reach the head.
    """
    in_layers = {WeightRole.ATTENTION, WeightRole.ROUTER, WeightRole.MLP}
    matrices = [weight for weight in _main_weights(rank) if weight.use in in_layers]
    routed = sum(_count(weight) for weight in matrices if _is_routed(weight))
    return routed * _chosen_share(whole), sum(map(_count, matrices)) - routed


def cache_bytes(rank: ModelSource, plan: MemoryPlan, context: int) -> float:
    """Return the bytes of cache that a rank reads to decode a token. A recurrent state is also written."""
    unit = plan.unit_bytes
    share = fmean(
        [spec.share_read(context) for spec in rank.meta_model.cache_specs if spec.pool == "pages"] or [1]
    )
    attended = share * context * unit["pages"] + min(context, plan.pools.window) * unit["windows"]
    return attended / PAGE_TOKENS + 2 * unit["states"]


def _is_routed(weight: MetaWeight) -> bool:
    return weight.use is WeightRole.MLP and len(weight.stored.shape) == 3 and weight.stored.shape[0] > 1


def _main_weights(source: ModelSource) -> list[MetaWeight]:
    """Return the weights of the model itself, without those of its MTP head."""
    return [weight for weight in source.meta_weights if _part(source, weight) != _MTP]


def _chosen_share(source: ModelSource) -> float:
    """Return the share of a stack of experts that one token uses. A stack may hold a shared expert too."""
    experts = source.meta_model.num_experts
    top_k = source.meta_model.experts_per_token
    stacks = [weight.stored.shape[0] for weight in _main_weights(source) if _is_routed(weight)]
    return fmean([(top_k + stacked - experts) / stacked for stacked in stacks] or [1])


def _count(weight: MetaWeight) -> int:
    return math.prod(weight.stored.shape)


def _layer(weight: MetaWeight) -> int | None:
    found = re.search(r"\b(?:layers|blk)\.(\d+)\.", weight.stored.name)
    return int(found[1]) if found else None


def _part(source: ModelSource, weight: MetaWeight) -> str:
    past_the_end = (_layer(weight) or 0) >= source.meta_model.num_layers
    if weight.use is WeightRole.DRAFT_HEAD or past_the_end or re.search(r"\bmtp\.", weight.stored.name):
        return _MTP
    return "experts" if _is_routed(weight) else _PARTS[weight.use]


def _format(part: str, encoding: str, weights: list[MetaWeight]) -> WeightGroup:
    layers = set() if part == _MTP else {layer for layer in map(_layer, weights) if layer is not None}
    nbytes = sum(weight.nbytes for weight in weights)
    return WeightGroup(part, sorted(layers), encoding, 8 * nbytes / sum(map(_count, weights)), nbytes)
