# distilgpt2 learns to put a set of triples into words, at epsilon 8 for each record.
# Data: DART, of Nan et al. (2021), MIT licence; its E2E and WebNLG parts keep their own.
# To try other settings, score on data/dart/dev; a change of `test_path` does not train again.
datasets:
  dart:
    kind: text
    path: data/dart/train
    test_path: data/dart/test
    input: tripleset
    target: text
    empty: skip                   # the test file has one empty reference
    population: 63000
    public: true

experiments:
  main:
    dataset: dart
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    model: {pretrained: distilbert/distilgpt2, max_target_tokens: 64}
    training: {steps: 80, batch_size: 64, clipping: per_matrix}
