"""Score a trained model."""

from dplib.stages.evaluate import evaluate

main = evaluate
