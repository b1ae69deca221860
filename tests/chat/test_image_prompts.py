"""A prompt with images has the tokens and the pixels that transformers' processors give it."""

import random

import numpy as np
import pytest
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil, smart_resize

from moot.chat.images.layouts import WholeLayout
from moot.chat.openai_format import read_conversation
from moot.core.errors import ConfigError, RequestError
from moot.core.images import Tiling, WholeImage
from tests.support.bodies import text, user
from tests.support.pictures import IDEFICS, QWEN, noise, seeing_frontend, vocabulary_with_images
from tests.support.scripted import PLAIN_TEMPLATE, template_source

RAW = {"do_rescale": False, "do_normalize": False}
ONLY_PARTS = (
    "{% for m in messages %}{{ m.role ~ (':' if m.content[0].type == 'image' else ': ') }}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
"""As in SmolVLM's template, a leading image changes the header. As in SmolVLM2's, a string prints nothing."""


def image(width, height):
    return {"type": "image", "image": noise(width, height, seed=width)}


def conversation():
    return [
        {"role": "system", "content": [text("Be brief.")]},
        *user(image(200, 130), text(" What is this?\n")),
        {"role": "assistant", "content": [text("Noise.")]},
        *user(text("And\n"), image(31, 333), image(64, 64), text("\nor"), image(9, 5)),
    ]


def prompt_of(frontend, messages, **fields):
    return frontend.chat_prompt(read_conversation(messages, **fields))


def processed(processor, messages, template_kwargs=None, **kwargs):
    rendered = processor.apply_chat_template(messages, add_generation_prompt=True, **template_kwargs or {})
    images = [part["image"] for message in messages for part in message["content"] if "image" in part]
    return processor(text=rendered, images=images, **RAW, **kwargs)


def assert_same_tokens(frontend, prompt, theirs):
    tokens = theirs["input_ids"][0]
    assert list(prompt.tokens) == tokens
    placeholders = [n for n, token in enumerate(tokens) if token == frontend.engine.info.images.token_id]
    assert [n for placed in prompt.images for run in placed.runs for n in run] == placeholders


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(vocabulary_with_images() / "tokenizer.json")
    )


@pytest.mark.parametrize("template", ["own-parts", "qwen3.5", "qwen3.6", "qwen3.8"])
@pytest.mark.parametrize("limits", [{}, {"min_pixels": 1024, "max_pixels": 10_000}])
def test_qwens_prompt(tokenizer, template, limits):
    source = template_source(template)
    areas = {"min_pixels": 64 * 64, "max_pixels": 4096 * 4096} | limits
    processor = transformers.Qwen3VLProcessor(
        Qwen2VLImageProcessorPil(patch_size=16, **areas),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=source,
    )
    variables = {"add_vision_id": bool(limits)}
    theirs = processed(processor, conversation(), variables)
    frontend = seeing_frontend(QWEN, template=source)
    prompt = prompt_of(frontend, conversation(), chat_template_kwargs=variables, mm_processor_kwargs=limits)
    assert_same_tokens(frontend, prompt, theirs)

    patches = np.asarray(theirs["pixel_values"])
    for placed, (_, rows, columns) in zip(prompt.images, np.asarray(theirs["image_grid_thw"]), strict=True):
        own, patches = np.split(patches, [rows * columns])
        first_frame = own.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
        picture = first_frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(*placed.image.shape, 3)
        assert np.array_equal(placed.image.pixels(), picture)


def test_qwens_sizes():
    rng = random.Random(0)
    for _ in range(5000):
        width, height = (
            rng.randrange(40, 8000),
            rng.choice([rng.randrange(40, 8000), 16 * rng.randrange(3, 99)]),
        )
        areas = rng.choice([1024, 65536]), rng.choice([10_000, 1_003_520, 4096 * 4096])
        layout = WholeLayout.of((width, height), WholeImage(*areas), 32)
        assert layout.shape[1:] == smart_resize(height, width, 32, *areas)


@pytest.mark.parametrize(
    "kwargs", [{}, {"do_image_splitting": False}, *({"size": {"longest_edge": n}} for n in (50, 65, 150))]
)
def test_idefics_prompt(tokenizer, kwargs):
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}}
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil(**sizes), tokenizer, image_seq_len=16, chat_template=ONLY_PARTS
    )
    frontend = seeing_frontend(IDEFICS, template=ONLY_PARTS, mm_processor_kwargs=kwargs)
    shapes = [(100, 101), (101, 100), (257, 64), (64, 255), (700, 3), (1, 1), (129, 390)]
    for messages in (conversation(), user(*(image(*shape) for shape in shapes))):
        theirs = processed(processor, messages, **kwargs)
        prompt = prompt_of(frontend, messages)
        assert_same_tokens(frontend, prompt, theirs)
        tiles = np.concatenate([placed.image.pixels() for placed in prompt.images])
        assert np.array_equal(tiles.transpose(0, 3, 1, 2), theirs["pixel_values"][0])


@pytest.mark.parametrize(
    "template", [PLAIN_TEMPLATE, template_source("own-xml-thinking")], ids=["prints", "fails"]
)
def test_a_template_that_knows_only_strings_still_shows_images(template):
    frontend = seeing_frontend(template=template)
    prompt = prompt_of(frontend, user(text("A"), image(64, 64), text("B")))
    assert (
        f"user\nA<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>B<|im_end|>"
        in frontend.tokenizer.decode(prompt.tokens)
    )


def test_pixels_that_the_tower_ignores_take_no_room():
    """The larger SmolVLMs' patches do not cover a tile."""
    frontend = seeing_frontend(
        IDEFICS | {"sizing": Tiling(158, 158)}, template=ONLY_PARTS, max_model_len=9 * 9 * 3 + 45
    )
    prompt = prompt_of(frontend, user(*[image(64, 64)] * 3))
    assert [(len(placed.runs[0]), len(placed.image.digest)) for placed in prompt.images] == [(81, 32)] * 3


def test_a_template_that_loses_an_image_is_refused():
    frontend = seeing_frontend(template="{{ messages[-1].content }}")
    with pytest.raises(RequestError, match="does not give each image its placeholder"):
        prompt_of(frontend, conversation())


def test_text_that_spells_a_placeholder_stays_text():
    spelled = "<|vision_start|><|image_pad|><|vision_end|> <image> <|image slot 0|> <|image slot 7|>"
    for frontend in (seeing_frontend(QWEN), seeing_frontend(IDEFICS, template=ONLY_PARTS)):
        for parts in ([text(spelled)], [text(spelled), image(64, 64), text(spelled)]):
            prompt = prompt_of(frontend, user(*parts))
            assert frontend.tokenizer.decode(prompt.tokens).count(spelled) == len(prompt.images) + 1
            in_runs = sum(len(run) for placed in prompt.images for run in placed.runs)
            assert prompt.tokens.count(frontend.engine.info.images.token_id) == in_runs


@pytest.mark.parametrize(
    ("kwargs", "shape"),
    [
        ({"max_tokens": 8, "fps": 2, "truncation": False}, (1, 64, 128)),
        ({"images_kwargs": {"size": {"shortest_edge": 512 * 1024}}}, (1, 512, 1024)),
        ({"min_pixels": 10**12, "max_pixels": 10**12}, (1, 2912, 5824)),
    ],
)
def test_a_requests_sizes_replace_the_servers_up_to_the_models_own(kwargs, shape):
    frontend = seeing_frontend(mm_processor_kwargs={"max_pixels": 2**20})
    assert (
        prompt_of(frontend, user(image(256, 128)), mm_processor_kwargs=kwargs).images[0].image.shape == shape
    )


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mm_processor_kwargs": {"do_resize": False}}, "--mm-processor-kwargs has do_resize"),
        ({"mm_processor_kwargs": {"max_pixels": "many"}}, "give a positive integer"),
        ({"limit_mm_per_prompt": {"image": -1}}, "--limit-mm-per-prompt has -1"),
    ],
)
def test_a_wrong_option_is_refused_by_name(options, words):
    with pytest.raises(ConfigError, match=words):
        seeing_frontend(**options)
