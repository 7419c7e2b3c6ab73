"""A random Llama that reads and writes bytes: small, exact in transformers, and quick to start."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE, HIDDEN_SIZE = 288, 128
END = 256
_CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write_checkpoint(folder):
    """Returns transformers' model of it."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=HIDDEN_SIZE,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=END,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    words += [f"word{number}" for number in range(len(words), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
    return model
