# 1,000 clients with four pairs each teach DistilBERT whether one sentence follows from another,
# at epsilon 4 for each client. DP-LAC finds the clipping threshold.
# Data: MNLI of Williams, Nangia and Bowman (2018), matched.
# Its dev set serves as the test set.
datasets:
  mnli:
    kind: text
    path: data/mnli/train
    test_path: data/mnli/dev
    public_records: 200
    input: [premise, hypothesis]
    label: label
    classes: [entailment, neutral, contradiction]
    public: true

experiments:
  main:
    dataset: mnli
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-5}
    repeats: 3
    model:
      pretrained: distilbert/distilbert-base-uncased
      prompt: "{premise}? {mask}, {hypothesis}"    # without it, the head learns next to nothing
      lora: none
    federated: {clients: 1000, records_per_client: 4, local_learning_rate: 10}
    training: {steps: 100, batch_size: 100, optimizer: sgd}    # rounds, and the expected cohort
    evaluation: {attack_records: 0}    # most training records are no client's
