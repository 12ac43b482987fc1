# The setting of the DP-Muon paper on DART, for a GPU: GPT-2 in full, lots of 1,024, ten passes.
# Data: DART, of Nan et al. (2021), MIT licence; its E2E and WebNLG parts keep their own.
# Every arm gets the noise that epsilon 8 needs. The learning rates are starting points, untuned.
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
    repeats: 3
    model: {pretrained: openai-community/gpt2, lora: none}
    training:
      steps: 615
      batch_size: 1024
      clip_norm: 0.7              # 0.1 for each of the 49 blocks
      clipping: per_matrix        # as in the paper's first version
      optimizer: muon
      learning_rate: 0.01
      muon: {adam_learning_rate: 0.002}
    runtime: {microbatch_size: 64}
    evaluation: {records: 13000, inputs: 6000, beams: 5}
  muon-bc: {extends: main, training: {optimizer: muon_bc}}
  adam:
    extends: main
    training: {optimizer: adam, learning_rate: 0.002, clip_norm: 0.1, clipping: flat}
