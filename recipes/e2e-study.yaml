# Five optimisers at one epsilon, on a pretrained model small enough for two cores.
# Its batches are too small to test the claims of the DP-Muon paper; `e2e-tiny` does that.
# Data: the E2E NLG challenge of Novikova, Dušek and Rieser (2017), CC BY-SA 4.0.
# The data is public. On private data every trial and repeat would be charged.
datasets:
  e2e:
    kind: text
    path: data/e2e/train
    test_path: data/e2e/test
    input: mr
    target: ref
    population: 42000
    public: true
  e2e-dev:
    kind: text
    path: data/e2e/train
    test_path: data/e2e/dev
    input: mr
    target: ref
    population: 42000
    public: true

experiments:
  # Each optimiser at the best of its trials, three times, scored on the test set.
  main:
    dataset: e2e
    workload: generation
    privacy: {epsilon: 8, delta: 1.0e-5}
    study: optimisers
    repeats: 3
    model:
      pretrained: EleutherAI/pythia-14m
      lora: none
      freeze_embeddings: true
      max_target_tokens: 64
    training:
      steps: 30
      batch_size: 40
      optimizer: adam
      learning_rate: 0.0005
      muon: {adam_learning_rate: 0.0005}
    runtime: {microbatch_size: 4}
    evaluation: {records: 200, inputs: 100}
  sgd: {extends: main, training: {optimizer: sgd, learning_rate: 0.012}}
  adam-bc: {extends: main, training: {optimizer: adam_bc, learning_rate: 0.00014}}
  muon: {extends: main, training: {optimizer: muon, clipping: per_matrix, learning_rate: 0.002}}
  muon-faster: {extends: muon, training: {learning_rate: 0.0027}}    # the control: 1.35 times
  muon-bc:
    extends: main
    training: {optimizer: muon_bc, clipping: per_matrix, learning_rate: 0.0015}

  # Four learning rates for each, once, scored on the dev set.
  adam-1:
    extends: main
    dataset: e2e-dev
    study: trials
    repeats: 1
    training: {optimizer: adam, learning_rate: 0.00025}
    evaluation: {inputs: 10}
  adam-2: {extends: adam-1, training: {optimizer: adam, learning_rate: 0.00035}}
  adam-3: {extends: adam-1, training: {optimizer: adam, learning_rate: 0.0005}}
  adam-4: {extends: adam-1, training: {optimizer: adam, learning_rate: 0.001}}
  sgd-1: {extends: adam-1, training: {optimizer: sgd, learning_rate: 0.006}}
  sgd-2: {extends: adam-1, training: {optimizer: sgd, learning_rate: 0.012}}
  sgd-3: {extends: adam-1, training: {optimizer: sgd, learning_rate: 0.017}}
  sgd-4: {extends: adam-1, training: {optimizer: sgd, learning_rate: 0.024}}
  adam-bc-1: {extends: adam-1, training: {optimizer: adam_bc, learning_rate: 0.0001}}
  adam-bc-2: {extends: adam-1, training: {optimizer: adam_bc, learning_rate: 0.00014}}
  adam-bc-3: {extends: adam-1, training: {optimizer: adam_bc, learning_rate: 0.0002}}
  adam-bc-4: {extends: adam-1, training: {optimizer: adam_bc, learning_rate: 0.0004}}
  muon-1: {extends: adam-1, training: {optimizer: muon, clipping: per_matrix, learning_rate: 0.001}}
  muon-2: {extends: adam-1, training: {optimizer: muon, clipping: per_matrix, learning_rate: 0.002}}
  muon-3: {extends: adam-1, training: {optimizer: muon, clipping: per_matrix, learning_rate: 0.004}}
  muon-4: {extends: adam-1, training: {optimizer: muon, clipping: per_matrix, learning_rate: 0.008}}
  muon-bc-1:
    extends: adam-1
    training: {optimizer: muon_bc, clipping: per_matrix, learning_rate: 0.00075}
  muon-bc-2: {extends: muon-bc-1, training: {learning_rate: 0.0015}}
  muon-bc-3: {extends: muon-bc-1, training: {learning_rate: 0.003}}
  muon-bc-4: {extends: muon-bc-1, training: {learning_rate: 0.006}}
