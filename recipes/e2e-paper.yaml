# The setting of the DP-Muon paper on E2E, for a GPU: GPT-2 in full, lots of 1,024, ten passes.
# Data: the E2E NLG challenge of Novikova, Dušek and Rieser (2017), CC BY-SA 4.0.
# Every arm gets the noise that epsilon 8 needs. The learning rates are starting points, untuned.
datasets:
  e2e:
    kind: text
    path: data/e2e/train
    test_path: data/e2e/test
    input: mr
    target: ref
    population: 42000
    public: true

experiments:
  main:
    dataset: e2e
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    study: optimisers
    repeats: 3
    model: {pretrained: openai-community/gpt2, lora: none}
    training:
      steps: 410
      batch_size: 1024
      clip_norm: 0.7              # 0.1 for each of the 49 blocks
      clipping: per_matrix        # as in the paper's first version
      optimizer: muon
      learning_rate: 0.01
      muon: {adam_learning_rate: 0.002}
    runtime: {microbatch_size: 64}
    evaluation: {records: 5000, inputs: 5000, beams: 5}
  muon-bc: {extends: main, training: {optimizer: muon_bc}}
  adam:
    extends: main
    training: {optimizer: adam, learning_rate: 0.002, clip_norm: 0.1, clipping: flat}
