"""Routing and the mixture-of-experts block, against the reference."""

import math
from dataclasses import replace

import pytest
import torch

from moot.kernels.records import Role
from moot.quant import QuantTensor
from tests.kernels.harness import AWQ, BASIC, ENCODINGS, Experts, random_weight, same_bits


def check_block(check, block, tokens, role):
    x = block.decisive_tokens(tokens)
    check(lambda kernels: block.on(kernels)(x, role))


@pytest.mark.parametrize("encoding", BASIC)
@pytest.mark.parametrize("tokens", [1, 21])
def test_each_encoding(check, role, encoding, tokens):
    check_block(check, Experts.random(encoding, 5, 2, hidden=70, inner=41), tokens, role)


@pytest.mark.parametrize("encoding", [name for name in ENCODINGS if name not in BASIC])
def test_each_encoding_over_several_blocks(check, role, encoding):
    check_block(check, Experts.random(encoding, 3, 2, hidden=288, inner=270), 3, role)


@pytest.mark.parametrize("tokens", [1, 21])
def test_each_matrix_of_each_expert_has_its_own_column_order(check, role, tokens):
    check_block(check, Experts.random(AWQ, 5, 2, hidden=200, inner=141, act_order=True), tokens, role)


@pytest.mark.parametrize(("count", "top_k"), [(2, 1), (2, 2), (32, 8), (103, 8), (512, 10)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_any_number_of_experts_with_a_quantized_router(check, role, count, top_k, renormalize):
    block = Experts.random("nvfp4", count, top_k, hidden=48, inner=16, router="nvfp4")
    check_block(check, replace(block, renormalize=renormalize), 3, role)


def test_each_expert_has_its_own_row_scales_and_bias(check, role):
    shapes = [(6, 40), (6, 24, 40), (6, 24, 40), (6, 40, 24)]
    weights = [random_weight("fp8", *shape, per_row=True) for shape in shapes]
    check_block(
        check, Experts(*weights, top_k=3, biases=[torch.randn(shape[:-1]) for shape in shapes]), 7, role
    )


def test_many_tokens_for_each_expert(check):
    check_block(check, Experts.random("q8_0", 3, 2, hidden=32, inner=32), 210, Role.PROMPT)


def test_ties_go_to_the_lower_index(kernels, role):
    block = Experts.random("bf16", 40, 3, hidden=32, inner=16)
    block = replace(block, router=QuantTensor.plain(torch.zeros(40, 32, dtype=torch.bfloat16)))
    _, experts = block.on(kernels)(torch.randn(2, 32), role)
    assert experts.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_token_that_is_not_finite_routes_in_range_and_disturbs_no_other(kernels, role, poison):
    run = Experts.random("nvfp4", 11, 4, hidden=32, inner=16).on(kernels)
    x = torch.randn(3, 32)
    clean, _ = run(x, role)
    x[1, 5] = poison
    out, experts = run(x, role)
    assert experts.min() >= 0 and experts.max() < 11
    assert not out[1].isfinite().all()
    assert same_bits(out[::2], clean[::2])
