"""Score a trained model."""

from dplib.stages.evaluate import evaluate
from tasks.signals import lacks_gpu


def main(name: str) -> None:
    lacks_gpu()
    evaluate(name)
