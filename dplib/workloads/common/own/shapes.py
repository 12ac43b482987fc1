"""What a factory is told of the records. All of it comes from params.yaml, and is public."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TableShape:
    """`forward` gets floats of the shape (rows, features), and returns (rows, outputs).

    Attributes:
        features: The length of a row. Each of its values lies in [0, 1].
        feature_names: What each value is, such as "age", "age missing" or "ward=north".
        outputs: The number of classes or, for a numeric label, 2.
    """

    features: int
    feature_names: tuple[str, ...]
    outputs: int


@dataclass(frozen=True)
class ImageShape:
    """`forward` gets (rows, channels, height, width) pixels in [0, 1], and returns (rows, outputs).

    Attributes:
        outputs: The number of classes.
    """

    channels: int
    height: int
    width: int
    outputs: int


@dataclass(frozen=True)
class TextShape:
    """`forward` gets `input_ids` and `attention_mask`, and returns (rows, outputs).

    Both have the shape (rows, length). The ids are padded on the right with 0, where the mask is
    False. Every row has at least one token.

    Attributes:
        vocab_size: One more than the largest id.
        outputs: The number of classes or, for a numeric label, 2.
    """

    vocab_size: int
    length: int
    outputs: int
