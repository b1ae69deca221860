"""A slot marks an image's place in a message's text, and then in the rendered prompt.

It carries the image's number, so it finds its image however the messages are sorted or joined on the way.
Escaping breaks any "<|" in users' text, so they cannot write a slot.
"""

import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np

from moot.chat.conversation import Message
from moot.chat.images.reader import PromptImage
from moot.chat.tokenizer import Tokenizer
from moot.core.errors import RequestError
from moot.core.images import PlacedImage

SLOT_START = "<|image slot "
_SLOT = re.compile(re.escape(SLOT_START) + r"(\d+)\|>")


def slot(number: int) -> str:
    return f"{SLOT_START}{number}|>"


def with_slots(message: Message, numbers: Iterator[int], escape: Callable[[str], str]) -> str:
    """Return a message's escaped text, with a slot for each attachment.

    The line breaks that set an attachment apart are dropped, since transformers writes none around an image.
    """
    cuts = [0, *(attachment.position for attachment in message.attachments), len(message.content)]
    first, *others = (message.content[start:end] for start, end in pairwise(cuts))
    texts = [first, *(text.removeprefix("\n") for text in others)]
    before_images = (escape(text.removesuffix("\n")) + slot(next(numbers)) for text in texts[:-1])
    return "".join(before_images) + escape(texts[-1])


def as_parts(content: str) -> list[dict[str, Any]]:
    """Return a text as the parts that templates take. Each slot stays in it, right after its image."""
    first, *others = content.split(SLOT_START)
    parts = [{"type": "text", "text": first}] if first or not others else []
    for text in others:
        parts += [{"type": "image"}, {"type": "text", "text": SLOT_START + text}]
    return parts


def fill_slots(
    text: str, images: Sequence[PromptImage], tokenizer: Tokenizer
) -> tuple[str, list[PromptImage]]:
    """Write each image's markup into a rendered prompt, and return the images in the prompt's order.

    The markup goes where the template wrote a placeholder. If it wrote none, it goes where the slot is.
    """
    placeholder = tokenizer.spelling(images[0].token_id)
    *pieces, last = _SLOT.split(text)
    ordered = [images[int(number)] for number in pieces[1::2]]
    if not placeholder or len({*map(id, ordered)}) < len(images):
        raise _unplaceable()
    filled = []
    for before, image in zip(pieces[::2], ordered, strict=True):
        if placeholder not in before:
            before += image.layout.frame.format(placeholder)
        filled.append(before.replace(placeholder, image.layout.markup(placeholder)))
    return "".join(filled) + last, ordered


def place_images(
    tokens: "array[int]", images: Sequence[PromptImage]
) -> tuple["array[int]", list[PlacedImage]]:
    """Repeat each tile's one placeholder for all of its tokens, and note where they stand."""
    positions = np.flatnonzero(np.asarray(tokens) == images[0].token_id).tolist()
    if len(positions) != sum(entry.image.shape[0] for entry in images):
        raise _unplaceable()
    remaining = iter(positions)
    prompt = array(tokens.typecode)
    placed = []
    start = 0
    for entry in images:
        runs = []
        for position in islice(remaining, entry.image.shape[0]):
            prompt += tokens[start:position]
            runs.append(range(len(prompt), len(prompt) + entry.tokens_per_tile))
            prompt += tokens[position : position + 1] * entry.tokens_per_tile
            start = position + 1
        placed.append(PlacedImage(entry.image, runs))
    return prompt + tokens[start:], placed


def _unplaceable() -> RequestError:
    return RequestError(
        "Could not process image: the chat template or the tokenizer does not give each image its "
        "placeholder; use the model's own",
        param="messages",
    )
