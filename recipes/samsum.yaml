# 1,000 clients with one chat each teach distilgpt2 to summarise, at epsilon 4 for each client.
# DP-LAC finds the clipping threshold, and the server runs Adam.
# Data: SAMSum of Gliwa et al. (2019), CC BY-NC-ND 4.0: for research only, and never to be shipped.
datasets:
  samsum:
    kind: text
    path: data/samsum/train
    test_path: data/samsum/test
    public_path: data/samsum/dev
    input: dialogue
    target: summary
    empty: skip
    public: true

experiments:
  main:
    dataset: samsum
    workload: generation
    privacy: {epsilon: 4, delta: 1.0e-5}
    model:
      pretrained: distilbert/distilgpt2
      prompt: "{input}\nSummary:"
      max_input_tokens: 128
      max_target_tokens: 40
      lora: {last_layers: 3}
    federated: {clients: 1000, records_per_client: 1}
    training:
      steps: 20                   # rounds
      batch_size: 40              # the expected cohort
      learning_rate: 0.005
      threshold: {validation_units: 12}
    evaluation: {records: 100, inputs: 60}
