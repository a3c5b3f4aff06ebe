"""A tiny model that calls a tool without any training: its weights are a table of which token follows which."""

import math

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.train.support import BOS, END, make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<turn>tools\n{% for tool in tools %}{{ tool.function.name }} {% endfor %}<end>"
    "{% endif %}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>{% endfor %}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant{{ '\n' }}{% endif %}"
)
OPENING = '{"name": "double", "arguments": {"number": '
FOLLOWS = {
    "\n": {"<tool_call>": 0.55, "y": 0.25, "n": 0.2},
    "<tool_call>": {OPENING: 1},
    OPENING: {"1": 0.5, "2": 0.3, "3": 0.2},
    **{digit: {"}}": 1} for digit in "123"},
    "}}": {"</tool_call>": 1},
}
"""A reply is `y`, `n`, or a call of `double` on 1, 2 or 3. Any other token is followed by the end."""


def write_tool_model(folder):
    tokenizer = make_tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", OPENING, "}}"])
    width, size = 128, len(tokenizer)
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    ends = {"bos_token_id": BOS, "eos_token_id": END, "pad_token_id": END}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=size, max_position_embeddings=1024, **sizes, **ends))
    logits = torch.zeros(size, width)
    for token, id_ in tokenizer.get_vocab().items():
        for following, share in FOLLOWS.get(token, {"<end>": 1}).items():
            logits[tokenizer.convert_tokens_to_ids(following), id_] = 20 + math.log(share)
    # The random attention is left in, so that logprobs depend on the whole context.
    model.model.embed_tokens.weight.data = 8 * torch.eye(size, width)
    model.lm_head.weight.data = logits / math.sqrt(width)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any but 3.
    """
    if number == 3:
        raise ValueError("not 3")
    return 2 * number
