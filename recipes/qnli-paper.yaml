# The setting of the DP-LAC paper, for a GPU: TinyLlama-1.1B, 1,000 clients and 200 rounds.
# The paper gives no cohort, local batch or LoRA scale, so those are ours, and untuned.
# Data: QNLI of Wang et al. (GLUE, 2019), from SQuAD (Rajpurkar et al.).
# Its dev set serves as the test set.
datasets:
  qnli:
    kind: text
    path: data/qnli/train
    test_path: data/qnli/dev
    public_records: 512
    input: [question, sentence]
    label: label
    classes: [entailment, not_entailment]
    public: true

experiments:
  main:
    dataset: qnli
    workload: classification
    privacy: {epsilon: 4, delta: 1.0e-5}
    study: rules
    model:
      pretrained: TinyLlama/TinyLlama_v1.1
      lora: {rank: 8, scale: 1, modules: [q_proj, v_proj], last_layers: none, freeze_a: false}
    federated: {clients: 1000, local_epochs: 1, local_batch_size: 16, local_learning_rate: 0.01}
    training: {steps: 200, batch_size: 100, optimizer: sgd, threshold: {validation_units: 512}}
    evaluation: {records: 10000}
  fixed: {extends: main, training: {clip_norm: 8, threshold: fixed}}
  quantile: {extends: main, training: {clip_norm: 8, threshold: quantile}}
  dp-clac: {extends: main, training: {threshold: dp_clac}}
