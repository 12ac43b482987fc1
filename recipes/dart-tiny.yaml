# The DP-Muon paper's claim on DART, with the tiny transformer and the settings of `e2e-tiny`.
# Data: DART, of Nan et al. (2021), MIT licence; its E2E and WebNLG parts keep their own.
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
    study: optimisers
    repeats: 4
    paired: true
    model:
      pretrained: none
      fresh: {width: 32, depth: 1, heads: 2, init_std: 0.18}
      max_input_tokens: 12
      max_target_tokens: 12
    training:
      steps: 50
      batch_size: 1024
      clip_norm: 1
      clipping: flat
      optimizer: adam
      learning_rate: 0.02
      momentum: 0.4
    runtime: {microbatch_size: 192}
    evaluation: {records: 2500, inputs: 16}
  muon-bc:
    extends: main
    training:
      optimizer: muon_bc
      learning_rate: 0.11
      muon: {momentum: 0.8, adam_learning_rate: 0.02}

# The paper's gain on DART is unknown to us, so MuonBC's gain over Adam on E2E stands in.
claims:
  muon-bc-beats-adam: {arm: muon-bc, control: main, metric: nll, change: -9.5%}
