# 1,000 clients with three pairs each teach DistilBERT whether a sentence answers a question,
# at epsilon 4 for each client. DP-LAC finds the clipping threshold.
# Data: QNLI of Wang et al. (GLUE, 2019), from SQuAD (Rajpurkar et al.).
# Its dev set serves as the test set.
datasets:
  qnli:
    kind: text
    path: data/qnli/train
    test_path: data/qnli/dev
    public_records: 200
    input: [question, sentence]
    label: label
    classes: [entailment, not_entailment]
    public: true

experiments:
  main:
    dataset: qnli
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-5}
    study: qnli
    model: {pretrained: distilbert/distilbert-base-uncased, lora: {modules: v_lin}}
    federated: {clients: 1000, records_per_client: 3, local_learning_rate: 10}
    training: {steps: 40, batch_size: 100, optimizer: sgd}    # rounds, and the expected cohort
    evaluation: {attack_records: 0}    # most training records are no client's
  head-only: {extends: main, model: {lora: none}}
