# A federated head on DistilBERT, and DP-LAC's vote at a local rate ten times as large.
# The clients add little on this task, so the rules are compared in dart40-study.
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
    study: sst2
    repeats: 3
    model: {pretrained: distilbert/distilbert-base-uncased, lora: none}
    federated: {clients: 1000, records_per_client: 4, local_learning_rate: 30}
    training:
      steps: 100
      batch_size: 100
      optimizer: sgd
      threshold: {validation_units: 512}
    evaluation: {attack_records: 0}
  non-private: {extends: main, privacy: none}
  fast-limited: {extends: main, study: vote, repeats: 5, federated: {local_learning_rate: 300}}
  fast: {extends: fast-limited, training: {threshold: {noise_limit: none}}}    # the paper's vote

claims:
  limit-helps: {arm: fast-limited, control: fast, metric: accuracy, change: 0.02}
