# The claims of the DP-Muon paper at its batch size, on a pretrained model small enough for a CPU.
# Data: the E2E NLG challenge of Novikova, Dušek and Rieser (2017), CC BY-SA 4.0.
# Each arm had nine trials for its rate and momentum, with `test_path: data/e2e/dev`.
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
  # Adam. Muon's other parameters take its rate and momentum.
  main:
    dataset: e2e
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    study: optimisers
    repeats: 3
    paired: true
    model:
      pretrained: EleutherAI/pythia-14m
      lora: none
      freeze_embeddings: true
      max_target_tokens: 64
    training:
      steps: 30
      batch_size: 1024
      clip_norm: 1
      optimizer: adam
      learning_rate: 0.00035
      momentum: 0.6
    runtime: {microbatch_size: 16}
    evaluation: {records: 2000, inputs: 300}
  sgd: {extends: main, training: {optimizer: sgd, learning_rate: 0.14, momentum: 0.8}}
  muon:
    extends: main
    training:
      optimizer: muon
      learning_rate: 0.011
      muon: {momentum: 0.6, adam_learning_rate: 0.00035}
  per-matrix: {extends: muon, training: {clipping: per_matrix, muon: {momentum: 0.8}}}
  muon-bc: {extends: muon, training: {optimizer: muon_bc, muon: {momentum: 0.8}}}
  # The trials gave the last two another momentum than `muon`, which this control rules out.
  muon-0.8: {extends: muon, training: {muon: {momentum: 0.8}}}

# The paper's NLLs are 0.4961 for Adam, 0.4553 for Muon and 0.4490 for MuonBC, and its BLEUs are
# 18.49 for Adam and 32.91 for Muon. Its gain over SGD is unknown to us, so that over Adam stands
# in. The 2% for flat clipping is our own guess.
claims:
  per-matrix-beats-adam: {arm: per-matrix, control: main, metric: nll, change: -8.2%}
  per-matrix-in-bleu: {arm: per-matrix, control: main, metric: bleu, change: 14.4}
  muon-beats-adam: {arm: muon, control: main, metric: nll, change: -8.2%}
  muon-in-bleu: {arm: muon, control: main, metric: bleu, change: 14.4}
  muon-beats-sgd: {arm: muon, control: sgd, metric: nll, change: -8.2%}
  correction-helps: {arm: muon-bc, control: muon, metric: nll, change: -1.4%}
  flat-helps: {arm: muon, control: per-matrix, metric: nll, change: -2%}
  correction-alone: {arm: muon-bc, control: muon-0.8, metric: nll, change: -1.4%}
  flat-alone: {arm: muon-0.8, control: per-matrix, metric: nll, change: -2%}
