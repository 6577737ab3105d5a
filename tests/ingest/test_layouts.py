"""A plain chat's layout gives what running its template gives, and its labels are those that offsets give."""

import json
import random
import types
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from headrace_server.ingest.recipe import ChatRecipe
from headrace_server.ingest.tokenizing.chat_encoding import _trained_tokens
from headrace_server.ingest.tokenizing.chats import ChatRenderer
from headrace_server.ingest.tokenizing.messages import Chat
from headrace_server.ingest.tokenizing.templates import ChatTemplate
from headrace_server.ingest.tokenizing.word_cache import WordCache
from tests.ingest.chat_support import PLAIN, say
from tests.ingest.odd_text import COUNT, odd_texts
from tests.ingest.support import SMOL
from tests.ingest.test_shipped_templates import TEMPLATES
from tests.ingest.test_word_cache import ALWAYS, BATCH, changed, family

pytestmark = pytest.mark.slow

TOKENS = [
    "<s>",
    "</s>",
    "<end>",
    "<|im_end|>",
    "<|eot_id|>",
    "</think>",
    "<tool_response>",
    "/no_think",
    "\ufdd0\ufdd1\ufdd2",
]
PLAIN_CHAT = Chat([say("user", " Rye? "), say("assistant", "Sold out.\n")] * 2)
ASSISTANT = ChatRecipe("assistant")


def renderer_of(source):
    return ChatRenderer(ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), TOKENS[:5])


def count_laid_out(source, count):
    """Compares each chat that has a layout."""
    renderer, chance, found = renderer_of(source), random.Random(0), 0
    texts = odd_texts(count, 0, TOKENS) + odd_texts(4 * count, 1, ["<", "end>", "\n"])
    for _ in range(count):
        roles = ["system"] * chance.randint(0, 1) + ["user", "assistant"] * 4
        roles = chance.choices(roles, k=4) if chance.random() < 0.2 else roles[: chance.randint(1, 9)]
        chat = Chat([say(role, chance.choice(texts)) for role in roles])
        recipe = ChatRecipe(chance.choice(["assistant", "assistant", "last", "all"]))
        if plain := renderer.layouts.render(chat, recipe):
            assert (*plain, []) == renderer.render_in_full(chat, recipe), ascii((chat, recipe))
            found += 1
    return found


def with_content(content):
    return PLAIN.replace("{{ m.content }}", content)


def test_smollm2s_chats():
    template = json.loads(Path(hf_hub_download(SMOL, "tokenizer_config.json")).read_text())["chat_template"]
    assert count_laid_out(template, COUNT // 10) > COUNT // 50


def test_every_template_that_trl_ships():
    taken = {name for name, path in TEMPLATES.items() if count_laid_out(path.read_text(), 10 + COUNT // 1000)}
    assert taken >= {"llama3", "llama3_1", "qwen2_5", "gemma", "phi3"}


@pytest.mark.parametrize(
    "source",
    [
        PLAIN,
        with_content("{{ '[' + m.content | trim + ']' }}"),
        with_content("{{ m.content if m.content and m.content is string else 'none' }}"),
        with_content("{{ loop.index }}{{ messages[0].role }}{{ m.content }}"),
        with_content(
            "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}"
        ),
        "{% set ns = namespace(n=0) %}" + with_content("{% set ns.n = ns.n + 1 %}{{ ns.n }}{{ m.content }}"),
    ],
)
def test_templates_that_only_write_their_texts(source):
    assert count_laid_out(source, 200) > 20


@pytest.mark.parametrize(
    "question",
    [
        "'Rye' in m.content",
        "m.content in 'a Rye? b'",
        "m.content == ' Rye? '",
        "m.content in [' Rye? ']",
        "m.content in {' Rye? ': 1}",
        "{' Rye? ': 1}[m.content]",
        "m.content > 'R'",
        "m.content | length > 6",
        "m.content | int",
        "m.content | float",
        "m.content[1] == 'R'",
        "m.content[1:2] == 'R'",
        "m.content.startswith(' R')",
        "m.content | attr('placeholder')",
        "m.content is lower",
        "m.content | reverse == 'a'",
        "m.content | wordcount > 1",
        "'Rye' in m | string",
        "'Rye' in m | tojson",
        "'Rye' in m.content ~ ''",
        "'Rye' in '%s' % m.content",
        "'Rye' in '{}'.format(m.content)",
        "'Rye' in [m.content] | join",
        "'Rye' in ''.join([m.content])",
        "'Rye' in m.content | trim('?')",
        "'Rye' in 'a'.replace('a', m.content)",
    ],
)
def test_a_template_that_looks_into_a_text_is_run_for_each_chat(question):
    renderer = renderer_of(with_content(f"{{{{ '!' if {question} }}}}{{{{ m.content }}}}"))
    assert renderer.layouts.render(PLAIN_CHAT, ASSISTANT) is None


@pytest.mark.parametrize(
    "content",
    [
        "{% set own %}{{ m.content }}{% endset %}{{ own | replace('Rye', 'Oats') }}",
        "{% filter replace('Rye', 'Oats') %}{{ m.content }}{% endfilter %}",
        "{% macro own(m) %}{{ m.content }}{% endmacro %}{{ own(m) | replace('Rye', 'Oats') }}",
        "{% autoescape true %}{{ m.content }}{% endautoescape %}",
        "{{ m.content }}{{ m.content }}",
        "{{ m.content | trim if loop.first else m.content }}",
        "{{ m.content }}{{ '.' if loop.last }}",
        "{{ m.content }}{{ messages | length }}",
        "{{ m.content }}{{ '.' if add_generation_prompt }}",
    ],
)
def test_so_is_one_that_changes_what_it_wrote_or_writes_a_turn_otherwise_once_others_follow(content):
    assert renderer_of(with_content(content)).layouts.render(PLAIN_CHAT, ASSISTANT) is None


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "llama3", "qwen"])
def test_the_tokens_of_a_span_are_those_that_offsets_give(name):
    tokenizer = changed(name, added_tokens=lambda own: [each | {"lstrip": False, "rstrip": False} for each in own])
    tokens, chance = [own.content for own in tokenizer.get_added_tokens_decoder().values()], random.Random(0)

    def encode(texts, special_tokens=False, with_offsets=True):
        asked.extend(texts)
        return tokenizer.encode_batch(texts, add_special_tokens=special_tokens)

    encoder = types.SimpleNamespace(words=WordCache(tokenizer, ALWAYS), encode=encode)
    for batch in range(max(1, COUNT // BATCH // 10)):
        texts, asked = [text + "." for text in odd_texts(BATCH, batch, tokens)], []
        spans = [[tuple(sorted(chance.sample(range(len(text) + 1), 2))) for _ in range(3)] for text in texts]
        made = encoder.words.encode([texts], False)
        starts, sizes = _trained_tokens(encoder, texts, spans, made, [])
        assert len(asked) < BATCH / 2
        wanted_starts, wanted_sizes = _trained_tokens(encoder, texts, spans, made, encode(texts))
        assert (starts.tolist(), sizes.tolist()) == (wanted_starts.tolist(), wanted_sizes.tolist())


@pytest.mark.parametrize("name", ["roberta", "bert", "prefix-space", "qwen"])
def test_offsets_that_are_trimmed_or_stretched_come_from_the_library(name):
    words = WordCache(family(name), ALWAYS)
    assert words.token_bounds(["a b"], words.encode([["a b"]], False)) is None
