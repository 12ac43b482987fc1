# The claims of the DP-Muon paper at three batch sizes, on a transformer small enough for one core.
# It starts from random weights, and writes a reference's first 12 bytes from the input's first 11.
# Data: the E2E NLG challenge of Novikova, Dušek and Rieser (2017), CC BY-SA 4.0.
# The rates and momenta were chosen with `test_path: data/e2e/dev`.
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
  # Adam, at the paper's batch size. Muon's other parameters take Adam's rate and momentum.
  main:
    dataset: e2e
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    study: batch-1024
    repeats: 5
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
  sgd: {extends: main, training: {optimizer: sgd, learning_rate: 1.4, momentum: 0.6}}
  muon:
    extends: main
    training:
      optimizer: muon
      learning_rate: 0.11
      muon: {momentum: 0.8, adam_learning_rate: 0.02}
  muon-bc: {extends: muon, training: {optimizer: muon_bc}}
  per-matrix:
    extends: muon
    training: {clipping: per_matrix, learning_rate: 0.16, muon: {momentum: 0.6}}

  adam-128:
    extends: main
    study: batch-128
    repeats: 6
    training: {batch_size: 128, learning_rate: 0.028, momentum: 0.6}
  sgd-128: {extends: adam-128, training: {optimizer: sgd, learning_rate: 1.0, momentum: 0.8}}
  muon-128:
    extends: adam-128
    training:
      optimizer: muon
      learning_rate: 0.16
      muon: {momentum: 0.8, adam_learning_rate: 0.028}
  muon-bc-128: {extends: muon-128, training: {optimizer: muon_bc, muon: {momentum: 0.6}}}
  per-matrix-128: {extends: muon-128, training: {clipping: per_matrix}}

  adam-4096:
    extends: main
    study: batch-4096
    repeats: 3
    training: {batch_size: 4096, momentum: 0.6}
  muon-4096:
    extends: adam-4096
    training:
      optimizer: muon
      learning_rate: 0.16
      muon: {momentum: 0.8, adam_learning_rate: 0.02}
  muon-bc-4096: {extends: muon-4096, training: {optimizer: muon_bc, muon: {momentum: 0.6}}}

# The paper's NLLs are 0.4961 for Adam, 0.4553 for Muon and 0.4490 for MuonBC. Its gain over SGD is
# unknown to us, so that over Adam stands in. The 2% for flat clipping is our own guess.
claims:
  per-matrix-beats-adam: {arm: per-matrix, control: main, metric: nll, change: -8.2%}
  muon-beats-adam: {arm: muon, control: main, metric: nll, change: -8.2%}
  muon-beats-adam-128: {arm: muon-128, control: adam-128, metric: nll, change: -8.2%}
  muon-beats-adam-4096: {arm: muon-4096, control: adam-4096, metric: nll, change: -8.2%}
  muon-beats-sgd: {arm: muon, control: sgd, metric: nll, change: -8.2%}
  muon-beats-sgd-128: {arm: muon-128, control: sgd-128, metric: nll, change: -8.2%}
  correction-helps: {arm: muon-bc, control: muon, metric: nll, change: -1.4%}
  correction-helps-128: {arm: muon-bc-128, control: muon-128, metric: nll, change: -1.4%}
  correction-helps-4096: {arm: muon-bc-4096, control: muon-4096, metric: nll, change: -1.4%}
  flat-helps: {arm: muon, control: per-matrix, metric: nll, change: -2%}
  flat-helps-128: {arm: muon-128, control: per-matrix-128, metric: nll, change: -2%}
