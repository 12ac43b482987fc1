"""Train an experiment under its budget, and show its curves in MLflow meanwhile."""

from dplib.stages.train import train
from tasks.live import live_curves
from tasks.signals import lacks_gpu


def main(name: str) -> None:
    train(name, live_curves, lacks_gpu())
