# 1,000 clients with four snippets each teach RoBERTa the sentiment of film reviews, at
# epsilon 4 for each client. DP-LAC finds the clipping threshold.
# Data: SST-2 of Socher et al. (2013), in its GLUE form. Its dev set serves as the test set.
datasets:
  sst2:
    kind: text
    path: data/sst2/train
    test_path: data/sst2/dev
    public_records: 512           # for DP-LAC's loss, and for the baseline that needs no client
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
    model:
      pretrained: FacebookAI/roberta-base
      prompt: "{sentence} It was{mask}."
      lora: {modules: value}
    federated: {clients: 1000, records_per_client: 4, local_learning_rate: 10}
    training: {steps: 40, batch_size: 100, optimizer: sgd}    # rounds, and the expected cohort
    evaluation: {attack_records: 0}    # most training records are no client's
  non-private: {extends: main, privacy: none, repeats: 1}
  head-only: {extends: main, model: {lora: none}}
