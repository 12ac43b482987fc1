# The six threshold rules at three budgets, and DP-LAC against a grid of fixed thresholds at four
# local rates. Only a head on DistilBERT is trained, so that each training takes seconds.
# Data: SST-2 of Socher et al. (2013), in its GLUE form. Its dev set serves as the test set.
datasets:
  sst2:
    kind: text
    path: data/sst2/train
    test_path: data/sst2/dev
    public_records: 512
    input: sentence
    label: label
    classes: [0, 1]
    public: true

experiments:
  main:
    dataset: sst2
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-5}
    study: rules
    repeats: 3
    model: {pretrained: distilbert/distilbert-base-uncased, lora: none}
    federated: {clients: 1000, records_per_client: 4, local_learning_rate: 30}
    training:
      steps: 100
      batch_size: 100
      optimizer: sgd
      threshold: {validation_units: 512, noise_limit: none}
    evaluation: {attack_records: 0}
  non-private: {extends: main, privacy: none}
  dp-clac: {extends: main, training: {threshold: dp_clac}}
  # The baselines start at 8, as in the paper.
  fixed: {extends: main, training: {clip_norm: 8, threshold: fixed}}
  quantile: {extends: main, training: {clip_norm: 8, threshold: quantile}}
  dynamic: {extends: main, training: {clip_norm: 8, threshold: dynamic}}
  automatic: {extends: main, training: {clip_norm: 8, threshold: automatic}}
  dp-lac-e2: {extends: main, privacy: {epsilon: 2}}
  dp-clac-e2: {extends: dp-clac, privacy: {epsilon: 2}}
  fixed-e2: {extends: fixed, privacy: {epsilon: 2}}
  quantile-e2: {extends: quantile, privacy: {epsilon: 2}}
  dynamic-e2: {extends: dynamic, privacy: {epsilon: 2}}
  automatic-e2: {extends: automatic, privacy: {epsilon: 2}}
  dp-lac-e8: {extends: main, privacy: {epsilon: 8}}
  dp-clac-e8: {extends: dp-clac, privacy: {epsilon: 8}}
  fixed-e8: {extends: fixed, privacy: {epsilon: 8}}
  quantile-e8: {extends: quantile, privacy: {epsilon: 8}}
  dynamic-e8: {extends: dynamic, privacy: {epsilon: 8}}
  automatic-e8: {extends: automatic, privacy: {epsilon: 8}}

  rate0.3: {extends: main, study: rate0.3, federated: {local_learning_rate: 0.3}}
  rate0.3-c0.03: {extends: rate0.3, training: {clip_norm: 0.03, threshold: fixed}}
  rate0.3-c0.06: {extends: rate0.3, training: {clip_norm: 0.06, threshold: fixed}}
  rate0.3-c0.125: {extends: rate0.3, training: {clip_norm: 0.125, threshold: fixed}}
  rate0.3-c0.25: {extends: rate0.3, training: {clip_norm: 0.25, threshold: fixed}}
  rate0.3-c0.5: {extends: rate0.3, training: {clip_norm: 0.5, threshold: fixed}}
  rate0.3-c1: {extends: rate0.3, training: {clip_norm: 1, threshold: fixed}}

  rate3: {extends: main, study: rate3, federated: {local_learning_rate: 3}}
  rate3-c0.25: {extends: rate3, training: {clip_norm: 0.25, threshold: fixed}}
  rate3-c0.5: {extends: rate3, training: {clip_norm: 0.5, threshold: fixed}}
  rate3-c1: {extends: rate3, training: {clip_norm: 1, threshold: fixed}}
  rate3-c2: {extends: rate3, training: {clip_norm: 2, threshold: fixed}}
  rate3-c4: {extends: rate3, training: {clip_norm: 4, threshold: fixed}}
  rate3-c8: {extends: rate3, training: {clip_norm: 8, threshold: fixed}}

  rate30: {extends: main, study: rate30, federated: {local_learning_rate: 30}}
  rate30-c1: {extends: rate30, training: {clip_norm: 1, threshold: fixed}}
  rate30-c2: {extends: rate30, training: {clip_norm: 2, threshold: fixed}}
  rate30-c4: {extends: rate30, training: {clip_norm: 4, threshold: fixed}}
  rate30-c8: {extends: rate30, training: {clip_norm: 8, threshold: fixed}}
  rate30-c16: {extends: rate30, training: {clip_norm: 16, threshold: fixed}}
  rate30-c32: {extends: rate30, training: {clip_norm: 32, threshold: fixed}}

  rate300: {extends: main, study: rate300, federated: {local_learning_rate: 300}}
  rate300-c1: {extends: rate300, training: {clip_norm: 1, threshold: fixed}}
  rate300-c2: {extends: rate300, training: {clip_norm: 2, threshold: fixed}}
  rate300-c4: {extends: rate300, training: {clip_norm: 4, threshold: fixed}}
  rate300-c8: {extends: rate300, training: {clip_norm: 8, threshold: fixed}}
  rate300-c16: {extends: rate300, training: {clip_norm: 16, threshold: fixed}}
  rate300-c64: {extends: rate300, training: {clip_norm: 64, threshold: fixed}}
