"""Tiny random models of several architectures, saved as a user's own folder would be."""

import string
from functools import partial

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from dplib.data.text.config import TextFormat
from dplib.workloads.classification.text.config import ClassifierModel
from dplib.workloads.classification.text.workload import ClassificationWorkload
from dplib.workloads.common.text.models import byte_tokenizer
from dplib.workloads.generation.config import CausalModel
from dplib.workloads.generation.workload import GenerationWorkload

_SIZE = {
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,  # so that what is written depends on the prompt
    "bos_token_id": 256,
    "eos_token_id": 256,
}
_GROUPED = {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 24},
    "llama": _GROUPED,
    "qwen3": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"final_logit_softcapping": 1.0},  # it changes its logits after the head
}


def save_model(folder, architecture="gpt2", seed=0):
    config = transformers.AutoConfig.for_model(
        architecture, **_SIZE, **ARCHITECTURES.get(architecture, {"intermediate_size": 24})
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def workload(**model):
    return GenerationWorkload(
        workload="generation",
        data=TextFormat(input="facts", target="note"),
        model=CausalModel(**{"max_input_tokens": 32, "max_target_tokens": 24} | model),
        records_per_unit=2,
        seed=0,
    )


_ENCODER = {
    "vocab_size": 261,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "max_position_embeddings": 66,
    "initializer_range": 0.3,
    "pad_token_id": 1,
}
ENCODERS = {
    "distilbert": {"hidden_dim": 24},
    "bert": {"intermediate_size": 24},
    "roberta": {"intermediate_size": 24, "type_vocab_size": 1},
}


_READ_PADDING = {
    "fnet": {"intermediate_size": 24},
    "convbert": {"intermediate_size": 24, "embedding_size": 16},
}


def save_encoder(folder, architecture="bert", seed=0):
    size = _ENCODER | (ENCODERS | _READ_PADDING)[architecture]
    config = transformers.AutoConfig.for_model(architecture, **size)
    torch.manual_seed(seed)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    if architecture == "roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
        tokenizer = partial(transformers.RobertaTokenizer, merges=[])
    else:
        letters = [*string.ascii_lowercase, *string.digits, *string.punctuation]
        tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *letters]
        tokens += [f"##{letter}" for letter in letters]
        kind = "DistilBertTokenizer" if architecture == "distilbert" else "BertTokenizer"
        tokenizer = getattr(transformers, kind)
    tokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    return str(folder)


def classifying(columns=("first", "second"), **model):
    return ClassificationWorkload(
        workload="classification",
        data=TextFormat(input=columns, label="kind", classes=("a", "b", "c")),
        model=ClassifierModel(**{"max_input_tokens": 48} | model),
        records_per_unit=2,
        seed=0,
    )
